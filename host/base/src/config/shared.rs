//! Comparing the settings that must be the same on all ranks.

use super::table::{SETTINGS, Setting, Values};
use crate::error::Result;
use crate::outcome::agree;
use serde::{Deserialize, Serialize};

/// How many settings must be the same on all ranks.
const COUNT: usize = {
    let mut count = 0;
    let mut index = 0;
    while index < SETTINGS.len() {
        count += SETTINGS[index].same_on_all_ranks.is_some() as usize;
        index += 1;
    }
    count
};

/// One rank's values of the settings that must be the same on all ranks, in the table's order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SharedSettings([String; COUNT]);

impl SharedSettings {
    /// This rank's, which it sends to the others.
    pub fn of(values: &Values) -> Self {
        let mut shared = Self::default();
        for (text, (setting, _)) in shared.0.iter_mut().zip(rows()) {
            *text = setting.value(values).unwrap_or_else(|| "none".into());
        }
        shared
    }

    /// Fails unless all `ranks` have the same values. The error names the first setting that differs.
    pub fn agree<'a>(ranks: impl Iterator<Item = &'a Self> + Clone) -> Result<()> {
        for (index, (setting, description)) in rows().enumerate() {
            let what = format!("{description} ({})", setting.variable);
            agree(&what, ranks.clone().map(|rank| &rank.0[index]))?;
        }
        Ok(())
    }
}

/// Those settings, each with what messages call it.
fn rows() -> impl Iterator<Item = (&'static Setting, &'static str)> {
    SETTINGS.iter().filter_map(|setting| Some((setting, setting.same_on_all_ranks?)))
}
