//! A run's results, as JSON and as a table.

use crate::sample::{Sample, Spread};
use crate::target::{Bound, Figure, Row};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What `results.json` holds, besides the rows that follow from it.
#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    pub gpu: Option<String>,
    /// By part, why it did not run or did not finish.
    pub skipped: BTreeMap<String, String>,
    pub failed: BTreeMap<String, String>,
    pub samples: Vec<Sample>,
}

impl Results {
    pub fn to_json(&self, rows: &[Row]) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct File<'a> {
            version: u32,
            rows: &'a [Row],
            #[serde(flatten)]
            results: &'a Results,
        }
        serde_json::to_string_pretty(&File { version: 1, rows, results: self })
    }
}

/// With three significant digits, or all of a whole number's.
fn number(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 4.0) as usize)
}

pub fn figure(Spread { median, least, most }: Spread, unit: &str) -> String {
    let [median, least, most] = [median, least, most].map(number);
    format!("{median} {} ({least} to {most})", unit.replace("us", "µs"))
}

/// The rows that were measured, in Markdown.
pub fn table(rows: &[Row]) -> String {
    let mut text = String::from(
        "| Measure | gin-rt | Beside | Ratio | Target | |\n|---|---|---|---|---|---|\n",
    );
    for Row { title, target, measured, met } in rows {
        let Some(measured) = measured else { continue };
        let cell = |it: &Figure| figure(it.spread, &it.unit);
        let (beside, ratio) = (measured.beside.as_ref())
            .map_or_else(Default::default, |other| (cell(other), number(measured.value)));
        let target = match target {
            Bound::AtLeast(least) => format!("≥ {least}"),
            Bound::AtMost(most) => format!("≤ {most}"),
            Bound::None => String::new(),
        };
        let ours = cell(&measured.ours);
        let met = met.map_or("", |met| ["missed", "met"][met as usize]);
        text += &format!("| {title} | {ours} | {beside} | {ratio} | {target} | {met} |\n");
    }
    text
}
