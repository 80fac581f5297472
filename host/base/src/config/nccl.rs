//! Parsers for NCCL's variables, which keep the meanings that NCCL gives them.
//!
//! Each returns the new value of a setting's field, or `None` if the text is not acceptable.

use super::partition::Partition;

pub fn list(text: &str) -> Option<Option<String>> {
    Some(Some(text.into()))
}

pub fn switch(text: &str) -> Option<bool> {
    Some(parse_c_integer(text)? != 0)
}

/// NCCL takes -1 to mean that it chooses.
pub fn none_if_negative(text: &str) -> Option<Option<usize>> {
    Some(usize::try_from(parse_c_integer(text)?).ok())
}

/// Where NCCL would choose, it chooses 0.
pub fn zero_if_negative(text: &str) -> Option<usize> {
    Some(none_if_negative(text)?.unwrap_or(0))
}

pub fn partition_index(text: &str) -> Option<Option<Partition>> {
    let index = u16::try_from(parse_c_integer(text)?).ok()?;
    Some(Some(Partition::Index(index)))
}

/// NCCL documents both 0 and everything above 31 as no timeout.
pub fn ack_timeout(text: &str) -> Option<usize> {
    let power = usize::try_from(parse_c_integer(text)?).ok()?;
    Some(if power > 31 { 0 } else { power })
}

/// Cluster recipes ask for more retries than the three bits of a queue pair can hold.
pub fn retry_count(text: &str) -> Option<usize> {
    let count = usize::try_from(parse_c_integer(text)?).ok()?;
    Some(count.min(7))
}

/// Reads a number as `strtoll` does for NCCL: a leading `0x` is hexadecimal, and a leading `0` octal.
fn parse_c_integer(text: &str) -> Option<i64> {
    match text.to_lowercase().strip_prefix("0x") {
        Some(digits) => i64::from_str_radix(digits, 16).ok(),
        None => i64::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }).ok(),
    }
}
