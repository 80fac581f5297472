//! Parsers for the values of flags, which accept them as people type them.

use crate::{Error, ErrorKind};
use gin_base::units;
use std::fmt::Display;

const MAX_SIZE: usize = 64 << 30;
const MAX_COUNT: usize = 128 << 20;
const MAX_SKEW: f64 = 4.0;

/// The error for a bad command line, which makes the command exit with status 2.
pub fn usage_error(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// The values of a flag that takes one or more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List<T>(pub Vec<T>);

/// Parses a number of bytes, such as `4K`.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let bytes = units::parse_size(text)?;
    if bytes > MAX_SIZE {
        return Err(format!("`{text}` is more than the limit of {}", units::format_size(MAX_SIZE)));
    }
    Ok(bytes)
}

/// Splits a list at commas, semicolons and spaces. A space before a unit, as in `4 KiB`, does not split.
fn split_list(text: &str) -> Vec<String> {
    let mut items = Vec::new();
    for part in text.split([',', ';']) {
        let first_of_part = items.len();
        for word in part.split_whitespace() {
            match items[first_of_part..].last_mut() {
                Some(number) if word.starts_with(char::is_alphabetic) => {
                    *number = format!("{number} {word}")
                }
                _ => items.push(word.to_owned()),
            }
        }
    }
    items
}

/// Parses a list with `parse_item`. In its errors, `noun` says what an item is.
fn parse_list<T>(
    text: &str,
    parse_item: fn(&str) -> Result<T, String>,
    noun: &str,
    example: &str,
) -> Result<List<T>, String> {
    let mut values = Vec::new();
    for item in split_list(text) {
        // This catches the second half of `1,024`.
        let number = item.trim_end_matches(|c: char| c.is_alphabetic() || c == ' ');
        if number.len() == 3 && number.starts_with('0') && number.parse::<u16>().is_ok() {
            return Err(format!(
                "`{item}` looks like part of a number; commas separate {noun}s, so write 1024 or 1K"
            ));
        }
        values.push(parse_item(&item)?);
    }
    if values.is_empty() {
        return Err(format!("give at least one {noun}, such as {example}"));
    }
    Ok(List(values))
}

/// Parses a list of sizes, such as `8,4K,1M`.
pub fn parse_sizes(text: &str) -> Result<List<usize>, String> {
    parse_list(text, parse_size, "size", "8,4K,1M")
}

/// Parses a list of counts, such as `1,16,4K`.
pub fn parse_counts(text: &str) -> Result<List<usize>, String> {
    parse_list(text, parse_count, "count", "1,16,4K")
}

/// Parses a list of exponents of Zipf's law, such as `0,0.5,1`.
pub fn parse_skews(text: &str) -> Result<List<f64>, String> {
    let parse_skew = |item: &str| match item.parse() {
        Ok(skew) if (0.0..=MAX_SKEW).contains(&skew) => Ok(skew),
        _ => Err(format!("`{item}` is not a number from 0 to {MAX_SKEW}")),
    };
    parse_list(text, parse_skew, "skew", "0,0.5,1")
}

/// Parses a count, such as `1000`, `1e3` or `4K`.
pub fn parse_count(text: &str) -> Result<usize, String> {
    match units::parse_size(text) {
        Ok(count) if count <= MAX_COUNT => Ok(count),
        _ => Err(format!("`{text}` is not a count from 0 to 128M, such as 1000 or 4K")),
    }
}

/// Parses a count from 1 to `MAX`.
pub fn parse_count_up_to<const MAX: usize>(text: &str) -> Result<usize, String> {
    match parse_count(text) {
        Ok(count) if (1..=MAX).contains(&count) => Ok(count),
        _ => Err(format!("`{text}` is not a count from 1 to {MAX}")),
    }
}

/// Parses a number of bytes or messages a second, such as `20M` or `50GB/s`. Here K is 1,000.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    let plain = text.replace([' ', '_'], "");
    let plain = plain.strip_suffix("/s").or(plain.strip_suffix("ps")).unwrap_or(&plain);
    if plain.ends_with('b') || plain.to_lowercase().ends_with("bit") {
        return Err(format!(
            "`{text}` may mean bits; give bytes, such as 50G or 50GB/s for 400 Gbit/s"
        ));
    }
    let plain = plain.trim_end_matches('B').to_uppercase();
    for (unit, scale) in [("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3), ("", 1.0)] {
        if let Some(number) = plain.strip_suffix(unit)
            && let Ok(number) = number.parse::<f64>()
            && (1.0..=1e18).contains(&(number * scale))
        {
            return Ok(number * scale);
        }
    }
    Err(format!("`{text}` is not a rate such as 20M, 12.5G or 50GB/s"))
}

/// Parses two different ranks, such as `0,1`.
pub fn parse_pair(text: &str) -> Result<[usize; 2], String> {
    match split_list(text).iter().map(|item| item.parse()).collect::<Vec<_>>()[..] {
        [Ok(a), Ok(b)] if a != b => Ok([a, b]),
        _ => Err(format!("`{text}` is not two different ranks, such as 0,1")),
    }
}

/// Parses rows and columns, such as `2x4`.
pub fn parse_process_grid(text: &str) -> Result<[usize; 2], String> {
    let sides = text.split(['x', 'X', '×', '*', ',', ' ']).filter(|side| !side.is_empty());
    match sides.map(parse_count).collect::<Vec<_>>()[..] {
        [Ok(rows), Ok(columns)] => Ok([rows, columns]),
        _ => Err(format!("`{text}` is not rows and columns, such as 2x4")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in [
            "8,4K,1M",
            "8, 4k, 1m,",
            "8B,4 KiB,1 MiB",
            "8 4KB 1mb",
            "8;4096;1_048_576",
            " 8 bytes , 4Ki , 1024 K",
        ] {
            assert_eq!(parse_sizes(text), Ok(List(vec![8, 4096, 1 << 20])), "{text}");
        }
        assert_eq!(parse_sizes("0,1.5K,2G"), Ok(List(vec![0, 1536, 2 << 30])));
    }

    #[test]
    fn an_unclear_size_says_why() {
        for (text, why) in [
            ("1,024", "commas separate"),
            ("4X", "not a size"),
            ("-8", "not a size"),
            ("8,K", "not a size"),
            ("nan", "not a size"),
            ("0.3K", "whole number"),
            ("65G", "limit"),
            (" , ", "at least one"),
        ] {
            assert!(parse_sizes(text).unwrap_err().contains(why), "{text}");
        }
    }

    #[test]
    fn counts_and_pairs_are_read_likewise() {
        assert_eq!(
            ["1000", "1_000", "1e3", "1k"].map(parse_count),
            [Ok(1000), Ok(1000), Ok(1000), Ok(1024)]
        );
        assert!(["1,000", "-1", "1.5", ""].map(parse_count).iter().all(Result::is_err));
        assert_eq!(parse_pair(" 3, 0"), Ok([3, 0]));
        assert!(["1,1", "1", "0,1,2", "a,b"].map(parse_pair).iter().all(Result::is_err));
    }

    #[test]
    fn process_grids_are_read_with_any_separator() {
        for text in ["2x4", " 2 X 4", "2×4", "2, 4"] {
            assert_eq!(parse_process_grid(text), Ok([2, 4]));
        }
        assert!(["2", "2x4x1", "x", "-2x4"].iter().all(|text| parse_process_grid(text).is_err()));
    }
}
