//! `--plot`: which of the rows' JSON fields are drawn.

use crate::bench::usage;
use crate::chart::{Chart, Line, Point};
use gin_rt::{Error, ErrorKind, Result};
use rustix::fs::{Access, access};
use serde_json::Value;
use std::fs::{OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The fields that tell apart the rows of one size.
const KINDS: [&str; 3] = ["phase", "call", "operation"];

pub fn parse_file(text: &str) -> Result<PathBuf, &'static str> {
    let is_svg = text.to_lowercase().ends_with(".svg");
    is_svg.then(|| text.into()).ok_or("a plot is SVG, so its name must end in .svg")
}

/// Finds a wrong path before the run, and leaves an earlier plot as it is.
pub fn check_writable(file: &Path) -> Result<()> {
    let refusal = |why: io::Error| usage(format!("--plot cannot write {}: {why}", file.display()));
    if file.exists() {
        OpenOptions::new().write(true).open(file).map_err(refusal)?;
    }
    access(file.with_file_name("."), Access::WRITE_OK).map_err(|why| refusal(why.into()))
}

pub fn write(file: &Path, rows: &[Value]) -> Result<()> {
    let written = chart(rows).to_svg().and_then(|svg| Ok(replace(file, &svg)?));
    written.map_err(|why| {
        Error::new(ErrorKind::Setup, format_args!("writing {}: {why}", file.display()))
    })
}

/// A signal may end the process at any moment, and must leave either plot whole.
fn replace(file: &Path, svg: &str) -> io::Result<()> {
    let mut draft = tempfile::Builder::new()
        .prefix(".gin")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(file.with_file_name("."))?;
    draft.write_all(svg.as_bytes())?;
    draft.persist(file)?;
    Ok(())
}

fn chart(rows: &[Value]) -> Chart {
    let first = rows.first().unwrap_or(&Value::Null);
    let text = |name: &str| first[name].as_str().unwrap_or_default();
    let (unit, fields): (_, &[_]) = match text("bench") {
        "bandwidth" => ("GB/s", &[("gb_per_s", "mean")]),
        "rate" => ("million puts a second", &[("mops", "mean")]),
        _ => ("µs", &[("p50_us", "p50"), ("p99_us", "p99")]),
    };
    let kind_of = |row: &Value| KINDS.iter().find_map(|name| Some(row[name].as_str()?.to_owned()));
    let mut kinds = Vec::new();
    for kind in rows.iter().map(kind_of) {
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    let mut lines = Vec::new();
    for (colour, kind) in kinds.into_iter().enumerate() {
        for (index, &(field, figure)) in fields.iter().enumerate() {
            let points = rows.iter().filter(|row| kind_of(row) == kind).filter_map(|row| {
                Some(Point {
                    bytes: row["bytes"].as_u64()?,
                    value: row[field].as_f64()?,
                    range: None,
                })
            });
            let label = kind.as_ref().map_or(figure.into(), |kind| format!("{kind}, {figure}"));
            lines.push(Line { label, colour, is_dashed: index > 0, points: points.collect() });
        }
    }
    let bench = text("bench");
    let backend = text("backend");
    let ranks = &first["ranks"];
    let title = format!("{bench}: {backend} backend, {ranks} ranks, {}", text("transport"));
    Chart { title, subtitle: provenance(rows, first), unit: unit.into(), lines }
}

/// A plot travels without its table, so it carries the table's warnings.
fn provenance(rows: &[Value], first: &Value) -> String {
    let device = first["device"].as_str().or(first["sides"][0]["device"].as_str()).unwrap_or("");
    match &first["simulated"] {
        _ if rows.iter().any(|row| row["wrong"] != 0) => "DATA ARRIVED WRONG".into(),
        Value::Null if first["same_host"] == true => {
            format!("{device}; one host, so these are not network figures")
        }
        Value::Null => device.into(),
        run if run["link_model"].is_null() => {
            "SIMULATED to look for bugs; the times mean nothing".into()
        }
        _ => "SIMULATED with a link model, not measured".into(),
    }
}
