//! A communicator's settings. Each is defined once, in `table.rs`.

mod choices;
mod cpus;
mod define;
mod known;
mod nccl;
mod partition;
#[cfg(test)]
mod reference_tests;
mod shared;
mod table;
#[cfg(test)]
mod tests;
mod value;

pub use choices::{Backend, Transport};
pub use cpus::ProxyCpus;
pub(crate) use cpus::parse_cpu_list;
pub use known::warn_of_unknown_variables;
pub use partition::Partition;
pub use shared::SharedSettings;
pub use table::{NcclVariable, SETTINGS, Setting, Values};

use crate::env::Variables;
use crate::error::Result;
use crate::kernels::Kernels;
use known::find_setting;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::Duration;

/// A communicator's settings. They are checked when it connects.
///
/// ```
/// # use gin_base::{Config, Result};
/// # use std::time::Duration;
/// # fn main() -> Result<()> {
/// // The program's choices, which `GIN_*` variables then override.
/// let config = Config::default().timeout(Duration::from_secs(5)).with_env()?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Config {
    values: Values,
    /// The settings that have been given a value, by their `GIN_*` variables. Each maps to the name
    /// that messages use for it: the same variable, or NCCL's if the value came from there.
    sources: BTreeMap<&'static str, &'static str>,
}

#[doc(hidden)]
impl Deref for Config {
    type Target = Values;

    fn deref(&self) -> &Values {
        &self.values
    }
}

impl Config {
    /// The defaults, overridden as by [`with_env`](Self::with_env).
    pub fn from_env() -> Result<Self> {
        Self::default().with_env()
    }

    /// These settings, overridden by the `GIN_*` variables that are set. `NCCL_SOCKET_IFNAME` and
    /// the `NCCL_IB_*` variables fill in what neither those nor a method of this type has set.
    pub fn with_env(self) -> Result<Self> {
        warn_of_unknown_variables();
        self.with_variables(&Variables::of_process())
    }

    /// Sets one setting from text, which is read as its variable would be. This is for programs that
    /// take settings from a file or a command line.
    ///
    /// `name` is the setting's method, its variable or a flag: `ring_depth`, `GIN_RING_DEPTH` or
    /// `--ring-depth`. An empty `value` restores the default. After an error nothing has changed.
    ///
    /// ```
    /// # use gin_base::{Config, Result};
    /// # fn main() -> Result<()> {
    /// let mut config = Config::default();
    /// config.set("ring_depth", "4K")?;
    /// assert_eq!(config.get("ring_depth")?.as_deref(), Some("4096"));
    /// # Ok(())
    /// # }
    /// ```
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let setting = find_setting(name)?;
        let value = value.trim();
        let mut values = self.values.clone();
        setting.read(&mut values, name, value)?;
        setting.check(&values, name)?;
        self.values = values;
        if value.is_empty() {
            self.sources.remove(setting.variable);
        } else {
            self.sources.insert(setting.variable, setting.variable);
        }
        Ok(())
    }

    /// The value of one setting as text, or `None` if it has none, as `gpu` has by default. `name` is
    /// as for [`set`](Self::set).
    pub fn get(&self, name: &str) -> Result<Option<String>> {
        Ok(find_setting(name)?.value(self))
    }

    /// Adds a crate's kernels to those that can be launched. They are all loaded when the
    /// communicator connects, because loading one later can block behind a kernel that is waiting.
    #[must_use]
    pub fn kernels(mut self, kernels: Kernels) -> Self {
        self.values.kernels.push(kernels);
        self
    }

    pub(crate) fn with_variables(mut self, variables: &Variables) -> Result<Self> {
        for setting in SETTINGS {
            self.read_variable(setting, variables)?;
        }
        self.check()?;
        Ok(self)
    }

    /// Reads the setting's own variable, or else NCCL's if nothing of ours has given a value.
    fn read_variable(&mut self, setting: &Setting, variables: &Variables) -> Result<()> {
        let ours = setting.variable;
        if let Some(text) = variables.text(ours) {
            setting.read(&mut self.values, ours, text)?;
            self.sources.insert(ours, ours);
        } else if let Some(nccl) = &setting.nccl
            && self.sources.get(ours) != Some(&ours)
        {
            let store = |text: &str| (nccl.parse)(&mut self.values, text);
            if variables.parse(nccl.name, nccl.accepts, store)?.is_some() {
                self.sources.insert(ours, nccl.name);
            }
        }
        Ok(())
    }
}

/// What the other crates of gin-rt and its tests call.
#[doc(hidden)]
impl Config {
    /// Fails unless every setting's value is allowed.
    pub fn check(&self) -> Result<()> {
        for setting in SETTINGS {
            setting.check(self, self.source_of(setting.variable))?;
        }
        Ok(())
    }

    /// These settings, overridden by the only variables that a simulation takes from its user.
    pub fn with_simulation_env(mut self) -> Result<Self> {
        warn_of_unknown_variables();
        let variables = Variables::of_process();
        for name in ["seed", "trace"] {
            self.read_variable(find_setting(name)?, &variables)?;
        }
        Ok(self)
    }

    /// Whether a method or a variable has given a value to the setting of that `GIN_*` variable.
    pub fn is_set(&self, variable: &str) -> bool {
        self.sources.contains_key(variable)
    }

    /// What messages call the setting of that `GIN_*` variable: NCCL's variable if that was read.
    pub fn source_of(&self, variable: &'static str) -> &'static str {
        self.sources.get(variable).copied().unwrap_or(variable)
    }

    /// Each setting that has been given a value, as `VARIABLE=value`.
    pub fn assignments(&self) -> Vec<String> {
        let mut assignments = Vec::new();
        for setting in SETTINGS {
            if let Some(source) = self.sources.get(setting.variable) {
                let value = setting.value(self).unwrap_or_else(|| "auto".into());
                assignments.push(format!("{source}={value}"));
            }
        }
        assignments
    }

    /// Sets the ticket at which the rings start counting. Nothing observable depends on it.
    #[must_use]
    pub fn first_ticket(mut self, first_ticket: u64) -> Self {
        self.values.first_ticket = first_ticket;
        self
    }
}

/// What follows from the settings.
impl Values {
    /// Whether the simulator runs the ranks.
    pub fn is_simulated(&self) -> bool {
        self.backend == Backend::Sim
    }

    /// The one seed that the simulator runs, if one was chosen.
    pub fn chosen_seed(&self) -> Option<u64> {
        self.seed
    }

    /// How long a rank may be silent if its host does not answer either.
    pub fn silence_limit(&self) -> Duration {
        let default = (self.timeout * 3 / 4).clamp(Duration::from_secs(1), Duration::from_secs(10));
        self.peer_timeout.unwrap_or(default)
    }

    /// How long a rank may be silent while its host still answers. A rank that exceeds it may be killed,
    /// so a short `timeout` does not bring it below 10 s. The waits for that rank time out sooner.
    pub fn pause_limit(&self) -> Duration {
        self.peer_timeout.unwrap_or(self.stall_limit().max(Duration::from_secs(10)))
    }

    /// How long the proxy lets a transfer make no progress. It ends just before the kernels' own
    /// deadline, so that their fault has a cause.
    pub fn stall_limit(&self) -> Duration {
        self.timeout - (self.timeout / 10).min(Duration::from_secs(1))
    }
}
