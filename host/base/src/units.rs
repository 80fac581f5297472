//! Sizes, counts and times as people type them, for settings and for the `gin` command.
//!
//! Each parser's error is a whole sentence that quotes the text.

use std::time::Duration;

/// Each unit's letter and its power of two, largest first.
const UNITS: [(&str, u32); 4] = [("G", 30), ("M", 20), ("K", 10), ("", 0)];
/// What may follow a unit's letter, as in `4KB` or `4 KiB`. None changes the value.
const UNIT_ENDINGS: [&str; 5] = ["", "B", "I", "IB", "BYTES"];
/// Below this, an `f64` holds every whole number.
const MAX_EXACT_FLOAT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// Reads a size or a count, such as `12`, `1_000`, `1e3`, `0x7fff`, `4K`, `1.5 MiB` or `2gb`. K, M
/// and G are powers of 1,024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let not_a_size = || format!("`{text}` is not a size such as 8, 4K or 1MiB");
    let too_large = || format!("`{text}` is more than the limit of a 64-bit number");

    let plain = text.trim().replace('_', "").to_uppercase();
    if let Some(digits) = plain.strip_prefix("0X") {
        return usize::from_str_radix(digits, 16).map_err(|_| not_a_size());
    }
    let number = plain.trim_end_matches(char::is_alphabetic);
    let scale = scale_of(&plain[number.len()..]).ok_or_else(not_a_size)?;
    let number = number.trim_end();

    // Whole numbers do not go through `f64`, which would round the large ones.
    if let Ok(whole) = number.parse::<usize>() {
        return whole.checked_mul(scale).ok_or_else(too_large);
    }
    let value = match number.parse::<f64>() {
        Ok(value) if value.is_sign_positive() => value * scale as f64,
        _ => return Err(not_a_size()),
    };
    if value >= MAX_EXACT_FLOAT {
        Err(too_large())
    } else if value.fract() != 0.0 {
        Err(format!("`{text}` is not a whole number of bytes"))
    } else {
        Ok(value as usize)
    }
}

/// The factor of a unit that is spelled in upper case.
fn scale_of(unit: &str) -> Option<usize> {
    for (letter, shift) in UNITS {
        if unit.strip_prefix(letter).is_some_and(|ending| UNIT_ENDINGS.contains(&ending)) {
            return Some(1 << shift);
        }
    }
    None
}

/// The shortest exact form of a size, such as `4K` or `1000`.
pub fn format_size(bytes: usize) -> String {
    for (letter, shift) in UNITS {
        if bytes != 0 && bytes.is_multiple_of(1 << shift) {
            return format!("{}{letter}", bytes >> shift);
        }
    }
    "0".into()
}

/// Reads a time such as `2s`, `500 ms` or `5µs`. A bare number is refused, because NCCL's timeouts
/// are in three different units.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // Keyboards give the Greek letter mu as well as the micro sign.
    let plain = text.trim().to_lowercase().replace('μ', "µ");
    humantime::parse_duration(&plain)
        .map_err(|_| format!("`{text}` is not a time with its unit, such as 5us, 500ms or 2s"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in
            ["4096", " 4096\r", "4_096", "4K", "4 k", "4KB", "4Ki", "4 KiB", "0x1000", "0X1000"]
        {
            assert_eq!(parse_size(text), Ok(4096), "{text}");
        }
        for (text, size) in [
            ("0", 0),
            ("8 bytes", 8),
            ("8B", 8),
            ("0x1B", 27),
            ("1e3", 1000),
            ("1.5K", 1536),
            ("1mb", 1_048_576),
            ("2G", 2_147_483_648),
            ("18446744073709551615", usize::MAX),
        ] {
            assert_eq!(parse_size(text), Ok(size), "{text}");
        }
    }

    #[test]
    fn an_unclear_size_says_why() {
        for text in ["", "K", "4X", "4KK", "-8", "-0", "1,024", "nan", "inf", "0x", "4é"] {
            assert!(parse_size(text).unwrap_err().contains("not a size"), "{text}");
        }
        assert!(parse_size("0.3K").unwrap_err().contains("whole number"));
        for text in ["18446744073709551616", "17179869184G", "1e999"] {
            assert!(parse_size(text).unwrap_err().contains("limit"), "{text}");
        }
    }

    #[test]
    fn a_size_is_written_in_its_largest_exact_unit() {
        let sizes = [0, 1000, 1024, 1536, 3 << 20, 1 << 40];
        assert_eq!(sizes.map(format_size), ["0", "1000", "1K", "1536", "3M", "1024G"]);
    }

    #[test]
    fn a_time_needs_its_unit() {
        for text in ["5us", " 5 US ", "5µs", "5μs", "5000ns"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_micros(5)), "{text}");
        }
        assert!(parse_duration("5").unwrap_err().contains("with its unit"));
    }
}
