//! Turning rows into text.

use super::csv;
use super::row::Row;
use gin_host::{Error, ErrorKind, Result};

/// A way to write rows as text.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// The cells in right-aligned columns, for a terminal.
    Table,
    /// The cells as a Markdown table.
    Markdown,
    /// The fields, as one JSON object a line.
    Json,
    /// The fields, as comma-separated values.
    Csv,
}

/// Writes rows in one format, one at a time, so that each can be shown as soon as it is measured.
pub struct Formatter {
    format: Format,
    /// The line of column names that was written last.
    header: String,
}

impl Formatter {
    pub fn new(format: Format) -> Self {
        Self { format, header: String::new() }
    }

    /// The line for a remark. Only a plain table has remarks, so this is empty in the other formats.
    pub fn note(&self, text: &str) -> String {
        if self.format == Format::Table { format!("# {text}\n") } else { String::new() }
    }

    /// The line for `row`. The column names come before it, unless they are those of the previous row.
    pub fn row(&mut self, row: &Row) -> Result<String> {
        let lines = match self.format {
            Format::Table => Ok(table_lines(row)),
            Format::Markdown => Ok(markdown_lines(row)),
            Format::Json => json_lines(row),
            Format::Csv => csv::lines(row),
        };
        let (header, line) = lines.map_err(|why| Error::new(ErrorKind::Internal, why))?;
        if header == self.header {
            return Ok(line);
        }
        self.header = header;
        Ok(format!("{}{line}", self.header))
    }
}

// Each of these returns a header and the row's own line.

fn table_lines(row: &Row) -> (String, String) {
    let mut headings = Vec::new();
    let mut texts = Vec::new();
    for cell in &row.cells {
        let width = cell.width.max(cell.heading.len());
        headings.push(format!("{:>width$}", cell.heading));
        texts.push(format!("{:>width$}", cell.text));
    }
    (headings.join(" ") + "\n", texts.join(" ") + "\n")
}

fn markdown_lines(row: &Row) -> (String, String) {
    let headings: Vec<_> = row.cells.iter().map(|cell| cell.heading).collect();
    let texts: Vec<_> = row.cells.iter().map(|cell| cell.text.as_str()).collect();
    let rule = "|---".repeat(headings.len());
    (format!("| {} |\n{rule}|\n", headings.join(" | ")), format!("| {} |\n", texts.join(" | ")))
}

fn json_lines(row: &Row) -> std::io::Result<(String, String)> {
    Ok((String::new(), serde_json::to_string(row)? + "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn two_rows(format: Format) -> String {
        let mut formatter = Formatter::new(format);
        let mut text = formatter.note("remark");
        for (bytes, floor) in [(8, Some(1.234)), (4096, None)] {
            let mut row = Row::default();
            row.field("sides", json!([{"host": "a,b"}]));
            row.field("bytes", bytes);
            row.cell("size", 5, bytes);
            row.column("floor", floor);
            text += &formatter.row(&row).unwrap();
        }
        text
    }

    #[test]
    fn tables_show_the_cells_under_one_header() {
        let table = "# remark\n size       floor\n    8        1.23\n 4096           -\n";
        assert_eq!(two_rows(Format::Table), table);
        let markdown = "| size | floor |\n|---|---|\n| 8 | 1.23 |\n| 4096 | - |\n";
        assert_eq!(two_rows(Format::Markdown), markdown);
    }

    #[test]
    fn json_and_csv_show_the_fields() {
        let json = "{\"sides\":[{\"host\":\"a,b\"}],\"bytes\":8,\"floor\":1.234}\n\
                    {\"sides\":[{\"host\":\"a,b\"}],\"bytes\":4096,\"floor\":null}\n";
        assert_eq!(two_rows(Format::Json), json);
        let csv = "bytes,floor,sides.0.host\n8,1.234,\"a,b\"\n4096,,\"a,b\"\n";
        assert_eq!(two_rows(Format::Csv), csv);
    }
}
