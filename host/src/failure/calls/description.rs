//! A collective call in words, such as "`all_reduce` of 4 f32 by Sum".

use std::fmt::{self, Write};

const WORDS: usize = 12;
const BYTES: usize = 8 * WORDS;

/// The text of everything that the members of a call must agree on. It has a fixed size, so that
/// describing a call does not allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Description {
    /// UTF-8, padded with zeros.
    text: [u64; WORDS],
    signature: u64,
}

impl Description {
    /// A text that is too long is cut short and ends in a hash of all of it, so that different texts
    /// stay different.
    pub fn new(text: fmt::Arguments) -> Self {
        const ENDING_BYTES: usize = "... #".len() + 16;
        let mut writer = TruncatingWriter { bytes: [0; BYTES], len: 0, overflow_hash: None };
        _ = writer.write_fmt(text); // The writer never fails.
        if let Some(overflow_hash) = writer.overflow_hash {
            let words: [u64; WORDS] = bytemuck::cast(writer.bytes);
            let whole_hash = mix(hash(&words), overflow_hash);
            writer.len = BYTES - ENDING_BYTES;
            _ = write!(writer, "... #{whole_hash:016x}");
        }
        let text: [u64; WORDS] = bytemuck::cast(writer.bytes);
        Self { text, signature: hash(&text) }
    }

    /// The hash of the text, which is all that a kernel gets of it.
    pub fn signature(&self) -> u64 {
        self.signature
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(String::from_utf8_lossy(bytemuck::bytes_of(&self.text)).trim_end_matches('\0'))
    }
}

/// A text buffer of a fixed size that hashes what does not fit.
struct TruncatingWriter {
    bytes: [u8; BYTES],
    len: usize,
    overflow_hash: Option<u64>,
}

impl Write for TruncatingWriter {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let (fits, rest) = text.as_bytes().split_at(text.len().min(BYTES - self.len));
        self.bytes[self.len..][..fits.len()].copy_from_slice(fits);
        self.len += fits.len();
        for &byte in rest {
            self.overflow_hash = Some(mix(self.overflow_hash.unwrap_or(1), byte.into()));
        }
        Ok(())
    }
}

/// A hash that is the same in every process.
pub fn hash(words: &[u64]) -> u64 {
    words.iter().copied().fold(1, mix)
}

fn mix(hash: u64, word: u64) -> u64 {
    (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_descriptions_that_differ_anywhere_stay_different() {
        let with_mark_at =
            |at: usize| Description::new(format_args!("{:at$}x{:1$}", "", 150 - at)).to_string();
        let texts: std::collections::BTreeSet<_> = (0..150).map(with_mark_at).collect();
        assert_eq!(texts.len(), 150);
    }
}
