//! Where the results go: standard output in one of three formats, a plot, and a progress bar.

mod csv;
mod plot;
mod progress;

use crate::say::print;
use clap::Args;
use gin_rt::{Communicator, Error, ErrorKind, Result};
pub use progress::Progress;
use serde::Serialize;
use serde_json::Value;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, PoisonError};

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputOptions {
    /// Print one JSON object for each row
    #[arg(long)]
    json: bool,
    /// Print the same fields as CSV, after a line of their names
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Also draw the results against size
    #[arg(long, value_name = "FILE.svg", value_parser = plot::parse_file)]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Format {
    #[default]
    Nothing,
    Table,
    Json,
    Csv,
}

/// The default one shows nothing.
#[derive(Default)]
pub struct Output {
    format: Format,
    plot: Option<PathBuf>,
    rows: Mutex<Vec<Value>>,
    pub progress: Progress,
}

impl Output {
    /// For the process that has rank 0.
    pub fn new(options: &OutputOptions) -> Result<Self> {
        options.plot.as_deref().map(plot::check_writable).transpose()?;
        let format = match options {
            OutputOptions { json: true, .. } => Format::Json,
            OutputOptions { csv: true, .. } => Format::Csv,
            _ => Format::Table,
        };
        let plot = options.plot.clone();
        let progress = Progress::on_terminal();
        Ok(Self { format, plot, rows: Mutex::default(), progress })
    }

    /// Only rank 0 shows anything.
    pub fn of_rank(&self, comm: &Communicator) -> &Self {
        static SILENT: LazyLock<Output> = LazyLock::new(Output::default);
        if comm.rank() == 0 { self } else { &SILENT }
    }

    /// Prints lines that only the table has.
    pub fn heading(&self, text: &str) -> Result<()> {
        if self.format == Format::Table { self.print(&format!("{text}\n")) } else { Ok(()) }
    }

    /// Adds a row, which the table shows as `line`.
    pub fn row(&self, fields: &impl Serialize, line: &str) -> Result<()> {
        let internal = |why| Error::new(ErrorKind::Internal, why);
        let row = serde_json::to_value(fields).map_err(internal)?;
        let mut rows = self.rows.lock().unwrap_or_else(PoisonError::into_inner);
        self.print(&match self.format {
            Format::Nothing => return Ok(()),
            Format::Table => format!("{line}\n"),
            Format::Json => serde_json::to_string(fields).map_err(internal)? + "\n",
            Format::Csv => csv::lines(&row, rows.is_empty())?,
        })?;
        rows.push(row);
        // After each row, so that a run that ends early leaves what it has measured.
        if let Some(file) = &self.plot {
            plot::write(file, &rows)?;
        }
        Ok(())
    }

    fn print(&self, text: &str) -> Result<()> {
        self.progress.suspend(|| print(text))
    }
}
