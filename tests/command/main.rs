//! The `gin` command, as a user runs it.

mod bench;
mod new;
mod output;
mod support;
mod terminal;
#[cfg(feature = "verbs")]
mod without_libibverbs;
