//! A run's results, as JSON and as a table.

use crate::sample::Sample;
use crate::target::{Bound, Verdict};
use gin_rt::report::{Format, Formatter, Row, Spread};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What `results.json` holds, besides the verdicts that follow from it.
#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    pub gpu: Option<String>,
    /// For each part that could not run here, what it needs.
    pub skipped: BTreeMap<String, String>,
    /// For each part that failed, why.
    pub failed: BTreeMap<String, String>,
    pub samples: Vec<Sample>,
}

impl Results {
    pub fn to_json(&self, verdicts: &[Verdict]) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct File<'a> {
            version: u32,
            rows: &'a [Verdict],
            #[serde(flatten)]
            results: &'a Results,
        }
        serde_json::to_string_pretty(&File { version: 1, rows: verdicts, results: self })
    }
}

/// Formats `value` with three significant digits, or with all of a larger number's whole digits.
fn number(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 4.0) as usize)
}

/// Formats a median with its unit and range.
pub fn figure(Spread { median, least, most }: Spread, unit: &str) -> String {
    let [median, least, most] = [median, least, most].map(number);
    format!("{median} {} ({least} to {most})", unit.replace("us", "µs"))
}

/// The targets that were measured, as a Markdown table.
pub fn table(verdicts: &[Verdict]) -> gin_rt::Result<String> {
    let mut formatter = Formatter::new(Format::Markdown);
    let mut text = String::new();
    for Verdict { title, target, measured, met } in verdicts {
        let Some(measured) = measured else { continue };
        let (beside, ratio) = match &measured.beside {
            Some(other) => (figure(other.spread, &other.unit), number(measured.value)),
            None => Default::default(),
        };
        let target = match target {
            Bound::AtLeast(least) => format!("≥ {least}"),
            Bound::AtMost(most) => format!("≤ {most}"),
            Bound::None => String::new(),
        };
        let outcome = match met {
            Some(true) => "met",
            Some(false) => "missed",
            None => "",
        };
        let mut row = Row::default();
        row.column("Measure", title);
        row.column("gin-rt", figure(measured.ours.spread, &measured.ours.unit));
        row.column("Beside", beside);
        row.column("Ratio", ratio);
        row.column("Target", target);
        row.column("", outcome);
        text += &formatter.row(&row)?;
    }
    Ok(text)
}
