//! Process-wide concerns of the operating system: `fork`, and the limit on open files.

pub mod fork;
pub mod open_files;
