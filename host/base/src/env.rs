//! Reading environment variables.

use crate::error::{Result, fail};
use crate::units::parse_size;
use std::collections::BTreeMap;

pub const RANK: &str = "GIN_RANK";
pub const WORLD_SIZE: &str = "GIN_WORLD_SIZE";
pub const LOCAL_RANK: &str = "GIN_LOCAL_RANK";
pub const ROOT: &str = "GIN_ROOT";
pub const TOKEN: &str = "GIN_TOKEN";
pub const LOG: &str = "GIN_LOG";

/// The `GIN_*` variables that are not in the table of settings. `gin-build` and the Python package read the last three.
pub const OTHER_VARIABLES: [&str; 9] = [
    RANK,
    WORLD_SIZE,
    LOCAL_RANK,
    ROOT,
    TOKEN,
    LOG,
    "GIN_PTX_TARGET_DIR",
    "GIN_DEEP_EP",
    "GIN_DEEP_EP_ORDERED",
];

/// What a variable that holds a number takes. It continues "it takes".
pub const WHOLE_NUMBER: &str = "a whole number, such as 8, 4K or 0x10";

/// A copy of an environment: this process's, or one that a test has made up.
pub struct Variables(BTreeMap<String, String>);

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(variables: I) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Variables {
    pub fn of_process() -> Self {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value))).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The variable's value, trimmed. One that is empty counts as not set.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// What `parse` makes of the variable, if it is set. `accepts` describes valid text for the error.
    pub fn parse<T>(
        &self,
        name: &str,
        accepts: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        match parse(text) {
            Some(value) => Ok(Some(value)),
            None => fail!(InvalidInput, "{name} is `{text}`, but it takes {accepts}"),
        }
    }

    /// The variable as a whole number, if it is set.
    pub fn count(&self, name: &str) -> Result<Option<usize>> {
        self.parse(name, WHOLE_NUMBER, |text| parse_size(text).ok())
    }
}
