//! Where the results go: standard output in one of three formats, a plot, and a progress bar.

mod plot;
mod progress;

pub use progress::Progress;

use crate::Result;
use crate::command::console::print;
use crate::report::{Format, Formatter, Row};
use clap::Args;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The flags that choose the output.
#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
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

/// The output of the process that has rank 0.
pub struct Output {
    plot: Option<PathBuf>,
    /// Only rank 0 takes this lock. It is there because the ranks' threads share the `Output`.
    written: Mutex<Written>,
    pub progress: Progress,
}

/// What has been output so far.
struct Written {
    formatter: Formatter,
    rows: Vec<Row>,
}

impl Output {
    pub fn new(flags: &OutputFlags) -> Result<Self> {
        if let Some(file) = &flags.plot {
            plot::check_writable(file)?;
        }
        let format = match flags {
            OutputFlags { json: true, .. } => Format::Json,
            OutputFlags { csv: true, .. } => Format::Csv,
            _ => Format::Table,
        };
        Ok(Self {
            plot: flags.plot.clone(),
            written: Mutex::new(Written { formatter: Formatter::new(format), rows: Vec::new() }),
            progress: Progress::on_terminal(),
        })
    }

    /// Prints a remark, if the format has remarks.
    pub fn note(&self, text: &str) -> Result<()> {
        self.print(&self.written().formatter.note(text))
    }

    /// Prints a row, and draws the plot again, so that a run that ends early leaves what it has measured.
    pub fn row(&self, row: Row) -> Result<()> {
        let mut written = self.written();
        self.print(&written.formatter.row(&row)?)?;
        written.rows.push(row);
        match &self.plot {
            Some(file) => plot::chart(&written.rows).save(file),
            None => Ok(()),
        }
    }

    fn written(&self) -> MutexGuard<'_, Written> {
        self.written.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn print(&self, text: &str) -> Result<()> {
        self.progress.suspend(|| print(text))
    }
}
