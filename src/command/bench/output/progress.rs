//! The progress bar.

use gin_base::units::format_size;
use indicatif::{ProgressBar, ProgressStyle};
use std::time::Duration;

/// A line on standard error with the current size and its rounds. The default one is hidden.
#[derive(Clone)]
pub struct Progress(ProgressBar);

impl Default for Progress {
    fn default() -> Self {
        Self(ProgressBar::hidden())
    }
}

impl Progress {
    /// Hidden unless standard error is a terminal.
    pub fn on_terminal() -> Self {
        let style =
            ProgressStyle::with_template("{elapsed:>3} {msg}[{wide_bar}] {pos}/{len} rounds")
                .expect("the template is valid");
        let bar = ProgressBar::new(0).with_style(style.progress_chars("=> "));
        if !bar.is_hidden() {
            // Redraw seldom, since the thread that draws takes a core from the benchmark.
            bar.enable_steady_tick(Duration::from_millis(500));
        }
        Self(bar)
    }

    /// Iterates over `sizes`, and shows each one on the bar as it is taken.
    pub fn sizes<'a>(&self, sizes: &'a [usize]) -> impl Iterator<Item = usize> + use<'a> {
        let bar = self.0.clone();
        let count = sizes.len();
        sizes.iter().zip(1..).map(move |(&bytes, number)| {
            bar.set_position(0);
            bar.set_message(format!("{}, size {number} of {count} ", format_size(bytes)));
            bytes
        })
    }

    /// Shows how many of the current rounds are done.
    pub fn rounds(&self, done: usize, all: usize) {
        self.0.set_length(all as u64);
        self.0.set_position(done as u64);
    }

    /// Takes the bar away while `print` runs.
    pub fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        self.0.suspend(print)
    }

    pub fn clear(&self) {
        self.0.finish_and_clear();
    }
}
