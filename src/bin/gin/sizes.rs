//! Sizes and counts as people type them. K is 1,024.

use std::time::Duration;

const UNITS: [(&str, u32); 4] = [("G", 30), ("M", 20), ("K", 10), ("", 0)];

/// A list of sizes in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes(pub Vec<usize>);

pub fn parse_size(text: &str) -> Result<usize, String> {
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let number = number.trim().replace('_', "");
    let unit = unit.trim().to_uppercase();
    let spelled = |name: &str| {
        ["", "B", "I", "IB", "BYTES"].iter().any(|ending| unit == format!("{name}{ending}"))
    };
    let shift = UNITS.iter().find(|(name, _)| spelled(name)).map(|&(_, shift)| shift);
    let (Ok(value), Some(shift), false) =
        (number.parse::<f64>(), shift, number.starts_with(['-', '+']))
    else {
        return Err(format!("`{text}` is not a size such as 8, 4K or 1MiB"));
    };
    let bytes = value * f64::from(1u32 << shift);
    if number.len() == 3 && number.starts_with('0') && !number.contains('.') {
        Err(format!(
            "`{text}` looks like part of a number; commas separate sizes, so write 1024 or 1K"
        ))
    } else if bytes.fract() != 0.0 {
        Err(format!("`{text}` is not a whole number of bytes"))
    } else if bytes > (1u64 << 36) as f64 {
        Err(format!("`{text}` is more than the limit of 64G"))
    } else {
        Ok(bytes as usize)
    }
}

/// The items of a list, separated by commas, semicolons or spaces. A space may also precede a unit.
fn items(text: &str) -> Vec<String> {
    let mut items = Vec::new();
    for part in text.split([',', ';']) {
        let first = items.len();
        for word in part.split_whitespace() {
            match items[first..].last_mut() {
                Some(number) if word.starts_with(char::is_alphabetic) => {
                    *number = format!("{number} {word}")
                }
                _ => items.push(word.to_owned()),
            }
        }
    }
    items
}

pub fn parse_sizes(text: &str) -> Result<Sizes, String> {
    let sizes: Vec<_> =
        items(text).iter().map(|item| parse_size(item)).collect::<Result<_, _>>()?;
    if sizes.is_empty() {
        Err("give at least one size, such as 8,4K,1M".into())
    } else {
        Ok(Sizes(sizes))
    }
}

pub fn parse_count(text: &str) -> Result<usize, String> {
    let scientific = text
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|count| count.fract() == 0.0 && (0.0..1e15).contains(count));
    let count = scientific.map(|count| count as usize).or_else(|| parse_size(text.trim()).ok());
    count
        .filter(|&count| count <= 1 << 27)
        .ok_or(format!("`{text}` is not a count from 0 to 128M, such as 1000 or 4K"))
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.trim().to_lowercase().replace('μ', "µ"))
        .map_err(|_| format!("`{text}` is not a time with its unit, such as 5us or 800ns"))
}

/// So many a second. Rates count in thousands.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    let plain = text.replace([' ', '_'], "");
    let plain = plain.strip_suffix("/s").or(plain.strip_suffix("ps")).unwrap_or(&plain);
    if plain.ends_with('b') || plain.to_lowercase().ends_with("bit") {
        return Err(format!(
            "`{text}` may mean bits; give bytes, such as 50G or 50GB/s for 400 Gbit/s"
        ));
    }
    let plain = plain.trim_end_matches('B').to_uppercase();
    let scaled = |(unit, scale)| Some(plain.strip_suffix(unit)?.parse::<f64>().ok()? * scale);
    let rate =
        [("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3), ("", 1.0)].into_iter().find_map(scaled);
    rate.filter(|rate| (1.0..=1e18).contains(rate))
        .ok_or(format!("`{text}` is not a rate such as 20M, 12.5G or 50GB/s"))
}

pub fn parse_pair(text: &str) -> Result<[usize; 2], String> {
    match items(text).iter().map(|item| item.parse()).collect::<Vec<_>>()[..] {
        [Ok(a), Ok(b)] if a != b => Ok([a, b]),
        _ => Err(format!("`{text}` is not two different ranks, such as 0,1")),
    }
}

/// The shortest exact form.
pub fn format_size(bytes: usize) -> String {
    let unit = UNITS.iter().find(|&&(_, shift)| bytes != 0 && bytes.is_multiple_of(1 << shift));
    unit.map_or("0".into(), |(name, shift)| format!("{}{name}", bytes >> shift))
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
            assert_eq!(parse_sizes(text), Ok(Sizes(vec![8, 4096, 1 << 20])), "{text}");
        }
        assert_eq!(parse_sizes("0,1.5K,2G"), Ok(Sizes(vec![0, 1536, 2 << 30])));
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
            ("99999999999999999999", "limit"),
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
}
