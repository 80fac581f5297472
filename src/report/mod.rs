//! Benchmark reporting, shared by `gin bench` and the programs in `benches/`.
//!
//! A benchmark summarises its times ([`Timing`], [`Spread`]) and describes each result as a [`Row`]. A
//! [`Formatter`] turns rows into a table, JSON or CSV, and a [`Chart`] plots results against size.

mod chart;
mod csv;
mod format;
mod row;
mod statistics;

pub use chart::{Axis, Chart, Line, Point};
pub use format::{Format, Formatter};
pub use row::Row;
pub use statistics::{Spread, Timing, percentile};
