//! Checks that the tables in `docs/configuration.md` agree with the table of settings.

use super::known::known_variables;
use super::{Config, SETTINGS, Setting};
use std::collections::HashMap;

fn page() -> String {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/configuration.md");
    std::fs::read_to_string(path).unwrap()
}

/// A row of one of the page's tables: its cells, by the headings of their columns.
type Row<'a> = HashMap<&'a str, &'a str>;

/// The rows of the tables that have a `Method` column.
fn rows_of_settings(page: &str) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    let mut headings = Vec::new();
    for line in page.lines() {
        let cells: Vec<_> = line.trim_matches('|').split('|').map(str::trim).collect();
        if !line.starts_with('|') {
            headings.clear();
        } else if cells.contains(&"Method") {
            headings = cells;
        } else if !headings.is_empty() && !cells[0].starts_with("---") {
            rows.push(headings.iter().copied().zip(cells).collect());
        }
    }
    rows
}

/// The value that `setting` gets from a word of the page, such as `8,192`, if it takes that.
fn value_of(setting: &Setting, word: &str) -> Option<String> {
    let mut text = word.trim_end_matches('.').replace(['`', ','], "");
    if let Some(power) = text.strip_prefix("2^") {
        text = 2u64.pow(power.parse().ok()?).to_string();
    }
    let mut config = Config::default();
    config.set(setting.name, &text).ok()?;
    setting.value(&config)
}

/// The range in a cell that has the words `LEAST to MOST`.
fn range_in(setting: &Setting, cell: &str) -> Option<String> {
    let (before, after) = cell.split_once(" to ")?;
    let least = value_of(setting, before.split(' ').next_back()?)?;
    let most = value_of(setting, after.split(' ').next()?)?;
    Some(format!("{least} to {most}"))
}

#[test]
fn the_page_has_each_settings_method_variables_default_and_range() {
    let page = page();
    let rows = rows_of_settings(&page);
    assert_eq!(rows.len(), SETTINGS.len(), "the page must have one row for each setting");
    for setting in SETTINGS {
        let name = setting.name;
        let mark = if setting.same_on_all_ranks.is_some() { " *" } else { "" };
        let method = format!("`{name}`{mark}");
        let row = rows.iter().find(|row| row["Method"] == method);
        let row = row.unwrap_or_else(|| panic!("the page has no row for {method}"));

        assert_eq!(row["Variable"], format!("`{}`", setting.variable));
        let nccl = setting.nccl.as_ref().map_or("", |nccl| nccl.name);
        assert_eq!(row.get("Else").unwrap_or(&"").trim_matches('`'), nccl, "{name}");
        let default = setting.value(&Config::default());
        // With no default, the cell describes in words what happens.
        if default.is_some() {
            assert_eq!(value_of(setting, row["Default"]), default, "the default of {name}");
        }
        assert_eq!(range_in(setting, row["Range"]), setting.range(), "the range of {name}");
    }
}

#[test]
fn the_page_names_every_variable_and_no_other() {
    let page = page();
    for variable in known_variables() {
        assert!(page.contains(&format!("`{variable}`")), "the page lacks {variable}");
    }
    for word in page.split(|c: char| !c.is_ascii_uppercase() && c != '_') {
        if word.starts_with("GIN_") && !word.ends_with('_') {
            assert!(known_variables().any(|known| known == word), "nothing reads {word}");
        }
    }
}
