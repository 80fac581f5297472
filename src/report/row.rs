//! One result of a benchmark.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use std::fmt::Display;

/// One result: named fields for JSON, CSV and plots, and the cells of its line in a table.
///
/// Both keep the order in which they were added. A row serialises as a map of its fields.
#[derive(Clone, Default)]
pub struct Row {
    fields: Vec<(&'static str, Value)>,
    pub(super) cells: Vec<Cell>,
}

/// A row's text in one column of a table.
#[derive(Clone)]
pub(super) struct Cell {
    pub heading: &'static str,
    /// The least width of the column in a plain table.
    pub width: usize,
    pub text: String,
}

impl Row {
    /// The width of a column that has no reason to have another.
    pub const USUAL_WIDTH: usize = 11;

    /// Adds a field, which tables do not show.
    pub fn field(&mut self, name: &'static str, value: impl Serialize) {
        self.fields.push((name, json!(value)));
    }

    /// Adds a cell, which only tables show.
    pub fn cell(&mut self, heading: &'static str, width: usize, text: impl Display) {
        self.cells.push(Cell { heading, width, text: text.to_string() });
    }

    /// Adds a field, and a cell that shows it under the same name.
    pub fn column(&mut self, name: &'static str, value: impl Serialize) {
        let value = json!(value);
        let text = match &value {
            Value::Null => "-".into(),
            Value::String(text) => text.clone(),
            Value::Number(number) if number.is_f64() => {
                format!("{:.2}", number.as_f64().unwrap_or_default())
            }
            other => other.to_string(),
        };
        self.cell(name, Self::USUAL_WIDTH, text);
        self.fields.push((name, value));
    }

    /// The field of that name, or null if there is none.
    pub fn get(&self, name: &str) -> &Value {
        let field = self.fields.iter().find(|(field_name, _)| *field_name == name);
        field.map_or(&Value::Null, |(_, value)| value)
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.fields.iter().map(|(name, value)| (name, value)))
    }
}
