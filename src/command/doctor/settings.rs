//! `gin doctor --settings`: every setting, with the value that it has in this environment.

use gin_base::config::{Config, SETTINGS};

/// For each setting, a line with its variable and value, and indented lines that describe it.
pub fn text(config: &Config) -> String {
    let defaults = Config::default();
    let mut text = String::new();
    for setting in SETTINGS {
        let value = setting.value(config).unwrap_or_else(|| "not set".into());
        text += &format!("{}: {value}", setting.variable);
        let source = config.source_of(setting.variable);
        if source != setting.variable {
            text += &format!(" (from {source})");
        }
        text += &format!("\n    {}\n    It takes {}.", setting.help, setting.accepts());
        if let Some(default) = setting.value(&defaults) {
            text += &format!(" The default is {default}.");
        }
        if setting.same_on_all_ranks.is_some() {
            text += " All ranks must agree on it.";
        }
        text += "\n";
    }
    text
}
