//! What the host can find wrong with a call's buffers.

use super::schedule::Collective;
use crate::plan::invalid;
use gin_device::Pod;
use gin_host::{Buffer, Result};

/// Where a buffer is. Registered windows can overlap without being the same.
#[derive(Clone, Copy)]
pub struct ByteRange {
    address: usize,
    len: usize,
    element_bytes: usize,
}

impl<T: Pod> From<&Buffer<T>> for ByteRange {
    fn from(buffer: &Buffer<T>) -> Self {
        Self { address: buffer.as_ptr().addr(), len: buffer.len(), element_bytes: size_of::<T>() }
    }
}

impl ByteRange {
    /// Its first `len` elements, if it has them. `what` names it.
    fn first(self, len: u128, what: impl Fn() -> String) -> Result<Self> {
        if len > self.len as u128 {
            return Err(invalid(format_args!(
                "{} needs {len} elements, but has {}",
                what(),
                self.len
            )));
        }
        Ok(Self { len: len as usize, ..self })
    }

    fn overlaps(self, other: Self) -> bool {
        let end = |it: Self| it.address + it.len * it.element_bytes;
        self.address.max(other.address) < end(self).min(end(other))
    }
}

/// For a call in a team of `size`. Returns whether the call is in place.
pub fn check_fixed_counts(
    collective: Collective,
    size: usize,
    count: usize,
    to: ByteRange,
    from: ByteRange,
) -> Result<bool> {
    let name = collective.name();
    let [to_pieces, from_pieces] = collective.pieces(size);
    let used = |extent: ByteRange, pieces: usize, role: &str| {
        let what = || format!("with a count of {count} on {size} members, the {role} of `{name}`");
        extent.first(pieces as u128 * count as u128, what)
    };
    let from = used(from, from_pieces, "source")?;
    let to = used(to, to_pieces, "destination")?;
    if to.address != from.address && to.overlaps(from) {
        return Err(invalid(format_args!(
            "the source and the destination of `{name}` overlap, but do not start together"
        )));
    }
    Ok(to.address == from.address)
}

/// For an all-to-all-v in a team of `size`. Each pair is the data and its counts.
pub fn check_variable_counts<T: Pod>(
    size: usize,
    (to, to_counts): (&Buffer<T>, &Buffer<u64>),
    (from, from_counts): (&Buffer<T>, &Buffer<u64>),
) -> Result<()> {
    let counts = |name, counts: &Buffer<u64>| -> Result<_> {
        let what = || format!("on {size} members, `{name}` of `all_to_all_v`");
        Ok((name, ByteRange::from(counts).first(size as u128, what)?))
    };
    let written = counts("to_counts", to_counts)?;
    let read = counts("from_counts", from_counts)?;
    let to = ("to", ByteRange::from(to));
    let from = ("from", ByteRange::from(from));
    let pairs = [(to, from), (to, read), (to, written), (written, from), (written, read)];
    match pairs.into_iter().find(|(a, b)| a.1.overlaps(b.1)) {
        Some(((a, _), (b, _))) => Err(invalid(format_args!(
            "`all_to_all_v` does not work in place, but `{a}` and `{b}` overlap"
        ))),
        None => Ok(()),
    }
}
