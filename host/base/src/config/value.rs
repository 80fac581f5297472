//! The types that settings have: how each is read from text, written as text, and checked.

use super::choices::{Backend, Transport};
use super::cpus::{ProxyCpus, parse_cpu_list};
use super::partition::Partition;
use crate::env::WHOLE_NUMBER;
use crate::units::{parse_duration, parse_size};
use rustix::fs::{Access, access};
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The type of a setting.
pub trait Value: Sized {
    /// Describes the text that `parse` takes. It continues "it takes".
    fn syntax() -> String;
    /// Reads text that is trimmed and not empty.
    fn parse(text: &str) -> Option<Self>;
    /// Writes it in a form that `parse` reads.
    fn show(&self) -> String;
}

impl Value for usize {
    fn syntax() -> String {
        WHOLE_NUMBER.into()
    }

    fn parse(text: &str) -> Option<Self> {
        parse_size(text).ok()
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for u64 {
    fn syntax() -> String {
        usize::syntax()
    }

    fn parse(text: &str) -> Option<Self> {
        usize::parse(text).map(|number| number as u64)
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for bool {
    fn syntax() -> String {
        "1 or 0 (or on, off, true, false, yes, no)".into()
    }

    fn parse(text: &str) -> Option<Self> {
        match &*text.to_lowercase() {
            "1" | "on" | "true" | "yes" => Some(true),
            "0" | "off" | "false" | "no" => Some(false),
            _ => None,
        }
    }

    fn show(&self) -> String {
        u8::from(*self).to_string()
    }
}

impl Value for Duration {
    fn syntax() -> String {
        "a time with its unit, such as 2s, 500ms or 5min".into()
    }

    fn parse(text: &str) -> Option<Self> {
        parse_duration(text).ok()
    }

    /// In the largest unit that gives a whole number.
    fn show(&self) -> String {
        const UNITS: [(&str, u128); 4] =
            [("days", 86_400_000_000_000), ("s", 1_000_000_000), ("ms", 1_000_000), ("us", 1000)];
        let nanos = self.as_nanos();
        for (unit, scale) in UNITS {
            if nanos >= scale && nanos.is_multiple_of(scale) {
                return format!("{}{unit}", nanos / scale);
            }
        }
        format!("{nanos}ns")
    }
}

/// A list of interfaces or devices. It is parsed where it is matched against them.
impl Value for String {
    fn syntax() -> String {
        "a list of names".into()
    }

    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }

    fn show(&self) -> String {
        self.clone()
    }
}

impl Value for PathBuf {
    fn syntax() -> String {
        "a path".into()
    }

    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }

    fn show(&self) -> String {
        self.display().to_string()
    }
}

/// Implements [`Value`] for the enums of `choices.rs`.
macro_rules! choices {
    ($($type:ty),+) => {$(
        impl Value for $type {
            fn syntax() -> String {
                Self::choices()
            }

            fn parse(text: &str) -> Option<Self> {
                text.parse().ok()
            }

            fn show(&self) -> String {
                self.to_string()
            }
        }
    )+};
}

choices!(Backend, Transport);

impl Value for ProxyCpus {
    fn syntax() -> String {
        Self::accepts()
    }

    fn parse(text: &str) -> Option<Self> {
        match &*text.to_lowercase() {
            "near" => Some(Self::Near),
            "none" | "off" => Some(Self::Unpinned),
            _ => parse_cpu_list(text).map(Self::List),
        }
    }

    fn show(&self) -> String {
        match self {
            Self::Near => "near".into(),
            Self::Unpinned => "none".into(),
            Self::List(cpus) if cpus.is_empty() => "an empty list".into(),
            Self::List(cpus) => cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(","),
        }
    }
}

impl Value for Partition {
    fn syntax() -> String {
        "a 16-bit partition key, such as 0x8001".into()
    }

    fn parse(text: &str) -> Option<Self> {
        u16::try_from(usize::parse(text)?).ok().map(Self::Key)
    }

    /// Only NCCL's variable gives an index, and `parse` does not read one back.
    fn show(&self) -> String {
        match self {
            Self::Key(key) => format!("{key:#x}"),
            Self::Index(index) => format!("index {index}"),
        }
    }
}

/// Such as `1 to 256`.
pub fn show_range<T: Value>(range: &RangeInclusive<T>) -> String {
    format!("{} to {}", range.start().show(), range.end().show())
}

/// Like each check here, its error continues "NAME is VALUE, ".
pub fn check_range<T: Value + PartialOrd>(
    value: &T,
    range: &RangeInclusive<T>,
) -> Result<(), String> {
    if range.contains(value) { Ok(()) } else { Err(format!("but it takes {}", show_range(range))) }
}

pub fn check_power_of_two(value: &usize) -> Result<(), String> {
    if value.is_power_of_two() { Ok(()) } else { Err("but it takes a power of two".into()) }
}

/// Checks that files can be written in `folder`, once it has been made. The folder for dumps is
/// checked early, because the moment of a failure is too late to learn that its dump is lost.
pub fn check_can_take_files(folder: &Path) -> Result<(), String> {
    let check = || -> io::Result<()> {
        let folder = std::path::absolute(folder)?;
        let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
        if !existing.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        Ok(access(existing, Access::WRITE_OK | Access::EXEC_OK)?)
    };
    check().map_err(|why| format!("which cannot take files: {why}"))
}
