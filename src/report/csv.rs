//! A row's fields as CSV.

use super::row::Row;
use serde_json::Value;
use std::io;

/// The columns that come first. The others follow in the order of their names.
const FIRST: [&str; 4] = ["bench", "bytes", "p50_us", "p99_us"];

/// The line of column names, and the line of values.
pub fn lines(row: &Row) -> io::Result<(String, String)> {
    let mut columns = Vec::new();
    flatten("", &serde_json::to_value(row)?, &mut columns);
    columns.sort_by_key(|(name, _)| {
        FIRST.iter().position(|first| first == name).unwrap_or(FIRST.len())
    });
    let (names, values): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    Ok((line(&names)?, line(&values)?))
}

fn line(record: &[String]) -> io::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(record)?;
    writer.flush()?;
    Ok(String::from_utf8_lossy(writer.get_ref()).into_owned())
}

/// Adds a name and a text to `columns` for each scalar in `value`. The name is the scalar's path, such as
/// `sides.0.host`.
fn flatten(path: &str, value: &Value, columns: &mut Vec<(String, String)>) {
    let path_to = |name: &str| if path.is_empty() { name.into() } else { format!("{path}.{name}") };
    match value {
        Value::Object(fields) => {
            for (name, field) in fields {
                flatten(&path_to(name), field, columns);
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                flatten(&path_to(&index.to_string()), item, columns);
            }
        }
        Value::Null => columns.push((path.into(), String::new())),
        Value::String(text) => columns.push((path.into(), text.clone())),
        other => columns.push((path.into(), other.to_string())),
    }
}
