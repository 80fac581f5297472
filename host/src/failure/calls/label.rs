//! A call's description, in the fixed form that a kernel takes as a parameter.

use gin_device::collective::TEXT_WORDS;
use std::fmt::{self, Write};
use std::marker::PhantomData;

const TEXT_BYTES: usize = 8 * TEXT_WORDS;

pub type Text = [u64; TEXT_WORDS];

/// Takes text of any length without allocating. What does not fit is hashed.
struct Writer {
    bytes: [u8; TEXT_BYTES],
    len: usize,
    overflow: Option<u64>,
}

impl Write for Writer {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let (fits, rest) = text.as_bytes().split_at(text.len().min(TEXT_BYTES - self.len));
        self.bytes[self.len..][..fits.len()].copy_from_slice(fits);
        self.len += fits.len();
        for &byte in rest {
            self.overflow = Some(mix(self.overflow.unwrap_or(1), byte.into()));
        }
        Ok(())
    }
}

/// A description that is too long ends in a hash of all of it, so different ones stay different.
pub fn encode(description: fmt::Arguments) -> Text {
    const ENDING_BYTES: usize = "... #".len() + 16;
    let mut writer = Writer { bytes: [0; TEXT_BYTES], len: 0, overflow: None };
    _ = writer.write_fmt(description); // The writer never fails.
    if let Some(overflow) = writer.overflow {
        let whole = mix(hash(&bytemuck::cast::<_, Text>(writer.bytes)), overflow);
        writer.len = TEXT_BYTES - ENDING_BYTES;
        _ = write!(writer, "... #{whole:016x}");
    }
    bytemuck::cast(writer.bytes)
}

pub fn decode(text: &Text) -> String {
    String::from_utf8_lossy(bytemuck::bytes_of(text)).trim_end_matches('\0').to_owned()
}

/// A hash that is the same in every process.
pub fn hash(words: &[u64]) -> u64 {
    words.iter().copied().fold(1, mix)
}

fn mix(hash: u64, word: u64) -> u64 {
    (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// Displays the name of `T` without its module paths, which differ between programs.
pub struct TypeName<T>(PhantomData<T>);

impl<T> Default for TypeName<T> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T> fmt::Display for TypeName<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ends_path = |letter: char| "<>[]();, ".contains(letter);
        for path in std::any::type_name::<T>().split_inclusive(ends_path) {
            f.write_str(path.rsplit(':').next().unwrap_or(path))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_descriptions_that_differ_anywhere_stay_different() {
        let with_mark_at = |at: usize| encode(format_args!("{:at$}x{:1$}", "", 150 - at));
        let texts: std::collections::BTreeSet<_> = (0..150).map(with_mark_at).collect();
        assert_eq!(texts.len(), 150);
    }

    #[test]
    fn type_names_lose_their_paths() {
        let name = TypeName::<[Option<gin_device::Bf16>; 2]>::default();
        assert_eq!(decode(&encode(format_args!("{name}"))), "[Option<Bf16>; 2]");
    }
}
