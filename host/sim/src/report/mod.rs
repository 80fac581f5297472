//! Puts what has gone wrong into words.

pub mod deadlock;
