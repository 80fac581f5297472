//! `--plot`: which fields of the rows are drawn.

use crate::Result;
use crate::command::parse::usage_error;
use crate::report::{Axis, Chart, Line, Point, Row};
use rustix::fs::{Access, access};
use std::fs::OpenOptions;
use std::io;
use std::path::{Path, PathBuf};

/// A benchmark with several rows for each size tells them apart by one of these fields.
const SERIES_FIELDS: [&str; 3] = ["phase", "call", "operation"];

pub fn parse_file(text: &str) -> Result<PathBuf, &'static str> {
    if text.to_lowercase().ends_with(".svg") {
        Ok(text.into())
    } else {
        Err("a plot is SVG, so its name must end in .svg")
    }
}

/// Finds a wrong path before the run starts. It leaves an earlier plot as it is.
pub fn check_writable(file: &Path) -> Result<()> {
    let refusal =
        |why: io::Error| usage_error(format_args!("--plot cannot write {}: {why}", file.display()));
    if file.exists() {
        OpenOptions::new().write(true).open(file).map_err(refusal)?;
    }
    access(file.with_file_name("."), Access::WRITE_OK).map_err(|why| refusal(why.into()))
}

/// The chart of `rows`, of which there is at least one.
pub fn chart(rows: &[Row]) -> Chart {
    let text = |name: &str| rows[0].get(name).as_str().unwrap_or_default();
    // The unit of the vertical axis, and each field to draw with its label.
    let (unit, figures): (_, &[_]) = match text("bench") {
        "bandwidth" => ("GB/s", &[("gb_per_s", "mean")]),
        "rate" => ("million puts a second", &[("mops", "mean")]),
        _ => ("µs", &[("p50_us", "p50"), ("p99_us", "p99")]),
    };
    let mut all_series = Vec::new();
    for series in rows.iter().map(series_of) {
        if !all_series.contains(&series) {
            all_series.push(series);
        }
    }
    let mut lines = Vec::new();
    for (colour, series) in all_series.into_iter().enumerate() {
        for (index, &(field, figure)) in figures.iter().enumerate() {
            let rows_of_series = rows.iter().filter(|row| series_of(row) == series);
            let points = rows_of_series.filter_map(|row| point(row, field)).collect();
            let label = match series {
                Some(series) => format!("{series}, {figure}"),
                None => figure.into(),
            };
            lines.push(Line { label, colour, is_dashed: index > 0, points });
        }
    }
    let title = format!(
        "{}: {} backend, {} ranks, {}",
        text("bench"),
        text("backend"),
        rows[0].get("ranks"),
        text("transport")
    );
    Chart { title, subtitle: subtitle(rows), axis: Axis::Bytes, unit: unit.into(), lines }
}

fn series_of(row: &Row) -> Option<&str> {
    SERIES_FIELDS.iter().find_map(|name| row.get(name).as_str())
}

fn point(row: &Row, field: &str) -> Option<Point> {
    Some(Point { size: row.get("bytes").as_u64()?, value: row.get(field).as_f64()?, range: None })
}

/// A plot gets passed around without its table, so its subtitle repeats the table's warnings.
fn subtitle(rows: &[Row]) -> String {
    let first = &rows[0];
    let device = first.get("device").as_str().or(first.get("sides")[0]["device"].as_str());
    let device = device.unwrap_or_default();
    let simulated = first.get("simulated");
    if rows.iter().any(|row| *row.get("wrong") != 0) {
        "DATA ARRIVED WRONG".into()
    } else if !simulated["link_model"].is_null() {
        "SIMULATED with a link model, not measured".into()
    } else if !simulated.is_null() {
        "SIMULATED to look for bugs; the times mean nothing".into()
    } else if *first.get("same_host") == true {
        format!("{device}; one host, so these are not network figures")
    } else {
        device.into()
    }
}
