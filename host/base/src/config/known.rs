//! Catching mistyped names of variables and settings, and suggesting the one that was meant.

use super::table::{SETTINGS, Setting};
use crate::env::{OTHER_VARIABLES, Variables};
use crate::error::{Result, fail};
use crate::logging;
use std::sync::Once;

/// Every `GIN_*` variable that some part of gin-rt reads.
pub(super) fn known_variables() -> impl Iterator<Item = &'static str> {
    SETTINGS.iter().map(|setting| setting.variable).chain(OTHER_VARIABLES)
}

/// Warns of each `GIN_*` variable that nothing reads. Only a process's first call does anything.
pub fn warn_of_unknown_variables() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        for name in Variables::of_process().names() {
            if let Some(warning) = warning_about(name) {
                logging::warn(warning);
            }
        }
    });
}

/// The warning leaves out the value, which may be a token under a mistyped name.
fn warning_about(name: &str) -> Option<String> {
    if known_variables().any(|known| known == name) {
        return None;
    }
    let upper = name.to_uppercase();
    let candidates = known_variables().filter_map(|known| known.strip_prefix("GIN_"));
    let nearest = nearest(upper.strip_prefix("GIN_")?, candidates);
    Some(format!("{name} is set, but gin-rt has no such variable; the nearest is GIN_{nearest}"))
}

/// The setting that is called `name`, which is spelled as its method, its variable or a flag:
/// `ring_depth`, `GIN_RING_DEPTH` or `--ring-depth`.
pub(super) fn find_setting(name: &str) -> Result<&'static Setting> {
    let plain = name.trim().trim_start_matches('-').replace('-', "_").to_lowercase();
    let plain = plain.strip_prefix("gin_").unwrap_or(&plain);
    match SETTINGS.iter().find(|setting| setting.name == plain) {
        Some(setting) => Ok(setting),
        None => {
            let nearest = nearest(plain, SETTINGS.iter().map(|setting| setting.name));
            fail!(InvalidInput, "gin-rt has no setting `{name}`; the nearest is `{nearest}`")
        }
    }
}

fn nearest<'a>(typed: &str, candidates: impl Iterator<Item = &'a str>) -> &'a str {
    // The first measure favours a shared start, and the second few edits. Either alone suggests odd names.
    let likeness = |candidate: &str| {
        strsim::jaro_winkler(typed, candidate) + strsim::normalized_levenshtein(typed, candidate)
    };
    candidates.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_name_is_answered_with_the_one_that_was_meant() {
        for (typed, meant) in [
            ("GIN_TIMOUT", "GIN_TIMEOUT"),
            ("GIN_WORLDSIZE", "GIN_WORLD_SIZE"),
            ("GIN_IB_RETRY_CNT", "GIN_IB_RETRIES"),
            ("GIN_IB_GID", "GIN_IB_GID_INDEX"),
            ("GIN_LOG_LEVEL", "GIN_LOG"),
            ("gin_transport", "GIN_TRANSPORT"),
        ] {
            let message = warning_about(typed).unwrap();
            assert!(message.starts_with(typed) && message.ends_with(meant), "{message}");
        }
    }

    #[test]
    fn known_and_foreign_names_pass() {
        for name in ["GIN_TOKEN", "GIN_LOCAL_RANK", "NCCL_GIN_TYPE", "GINKGO_EDITOR", "PATH"] {
            assert_eq!(warning_about(name), None);
        }
    }
}
