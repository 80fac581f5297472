//! Reading `GIN_*` variables.

use crate::error::{Result, fail};
use std::time::Duration;

/// A source of environment variables.
pub struct Variables<F>(pub F);

impl Variables<fn(&str) -> Option<String>> {
    pub fn of_process() -> Self {
        Self(|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }
}

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    /// A variable that is empty counts as not set.
    pub fn text(&self, name: &str) -> Option<String> {
        (self.0)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub fn parse<T>(
        &self,
        name: &str,
        accepts: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        match parse(&text) {
            Some(value) => Ok(Some(value)),
            None => fail!(InvalidInput, "{name} is `{text}`, but it takes {accepts}"),
        }
    }

    pub fn count(&self, name: &str) -> Result<Option<usize>> {
        self.parse(name, "a whole number, such as 8, 4K or 0x10", parse_count)
    }

    pub fn switch(&self, name: &str) -> Result<Option<bool>> {
        self.parse(name, "1 or 0 (or on, off, true, false, yes, no)", |text| {
            match &*text.to_lowercase() {
                "1" | "on" | "true" | "yes" => Some(true),
                "0" | "off" | "false" | "no" => Some(false),
                _ => None,
            }
        })
    }

    /// A bare number is refused: NCCL's timeouts are in three different units.
    pub fn duration(&self, name: &str) -> Result<Option<Duration>> {
        let accepts = "a time with its unit, such as 2s, 500ms or 5min";
        self.parse(name, accepts, |text| humantime::parse_duration(&text.to_lowercase()).ok())
    }
}

/// Reads `12`, `0x7fff`, or a number of `K`, `M` or `G`, which are powers of 1,024.
pub(super) fn parse_count(text: &str) -> Option<usize> {
    let text = text.to_lowercase();
    if let Some(digits) = text.strip_prefix("0x") {
        return usize::from_str_radix(digits, 16).ok();
    }
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = match unit {
        "" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        _ => return None,
    };
    digits.trim().parse::<usize>().ok()?.checked_mul(scale)
}
