//! Logging to standard error, controlled by `GIN_LOG`.

use crate::env::{LOG, Variables};
use crate::error::{Result, printable};
use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// The `tracing` target of the host's events. The host is several crates, and users filter them all
/// with `gin_host`. So each event in another crate than gin-host names this target.
pub const TARGET: &str = "gin_host";

static MUTED: AtomicBool = AtomicBool::new(false);

/// Silences the subscriber of [`init_logging`] for the rest of the process. It is safe to call from a
/// signal handler.
pub fn mute_logging() {
    MUTED.store(true, Relaxed);
}

/// Installs a subscriber that writes to standard error, with the filter in `GIN_LOG` or else `default`.
/// It does nothing if there is neither, or if the application has installed a subscriber.
pub fn init_logging(default: Option<&str>) -> Result<()> {
    let accepts =
        "off, error, warn, info, debug or trace, or a list such as `warn,gin_proxy=debug`";
    let chosen = Variables::of_process().parse(LOG, accepts, parse_filter)?;
    if let Some(filter) = chosen.or_else(|| parse_filter(default?)) {
        let writer = std::io::stderr.with_filter(|_| !MUTED.load(Relaxed));
        let output = tracing_subscriber::fmt::layer().with_writer(writer);
        // This fails if there is a subscriber already, which then gets the events.
        let _ = tracing_subscriber::registry().with(output).with(filter).try_init();
    }
    Ok(())
}

/// Tells the user something that they should see without asking for a log: through the `tracing`
/// subscriber if there is one, and otherwise on standard error. It installs no subscriber, since
/// the application may yet install its own.
pub fn warn(message: impl Display) {
    let message = printable(&message.to_string());
    if !tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
        return tracing::warn!(target: TARGET, "{message}");
    }
    let filter = Variables::of_process().text(LOG).and_then(parse_filter);
    if filter.is_none_or(|filter| filter.would_enable(TARGET, &Level::WARN)) {
        // One write keeps the lines of several ranks apart. If it fails there is nobody to tell.
        let _ = std::io::stderr().write_all(format!("gin-rt: warning: {message}\n").as_bytes());
    }
}

/// Reads a filter such as `warn,gin_proxy=debug`. It is stricter than `Targets`, which would take a
/// mistyped level for the name of a target, and log nothing.
fn parse_filter(text: &str) -> Option<Targets> {
    let text = text.to_lowercase().replace(' ', "").replace("warning", "warn");
    let understood = |part: &str| {
        part.starts_with("gin") || part.contains('=') || part.parse::<LevelFilter>().is_ok()
    };
    text.split(',').all(understood).then(|| text.parse().ok())?
}
