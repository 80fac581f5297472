//! Puts what has gone wrong into words: who, where in the source, and what would mend it.

mod deadlock;
mod party;
mod race;

pub use deadlock::{report_deadlock, report_divergence};
pub use race::report_if_race;
