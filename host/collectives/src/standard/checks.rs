//! The checks that the host makes of a call's buffers: their lengths, and whether they overlap.

use super::schedule::Collective;
use crate::element::ElementType;
use crate::ranges::{addresses, overlap};
use gin_base::fail;
use gin_host::{DataType, Result, Team, UntypedBuffer};
use std::fmt::Display;
use std::ops::Range;

/// The addresses of the first `len` elements of `buffer`, if it has that many. `name` is what an error
/// calls it.
fn first_elements(
    buffer: &UntypedBuffer,
    element: ElementType,
    len: u128,
    name: impl Display,
) -> Result<Range<usize>> {
    let available = element.len_of(buffer, &name)?;
    if len > available as u128 {
        fail!(InvalidInput, "{name} needs {len} elements, but has {available}");
    }
    Ok(addresses(buffer, len as usize * element.size()))
}

/// Checks a call with `count` elements in each piece. Returns whether the call is in place.
pub fn check_fixed_counts(
    collective: Collective,
    team: &Team,
    count: usize,
    element: ElementType,
    to: &UntypedBuffer,
    from: &UntypedBuffer,
) -> Result<bool> {
    let name = collective.name();
    let size = team.size();
    let [to_pieces, from_pieces] = collective.pieces(size);
    let used = |buffer: &UntypedBuffer, pieces: usize, role: &str| {
        first_elements(
            buffer,
            element,
            pieces as u128 * count as u128,
            format_args!("with a count of {count} on {size} members, the {role} of `{name}`"),
        )
    };
    let read = used(from, from_pieces, "source")?;
    let written = used(to, to_pieces, "destination")?;
    let is_in_place = written.start == read.start;
    if !is_in_place && overlap(&written, &read) {
        fail!(
            InvalidInput,
            "the source and the destination of `{name}` overlap, but do not start together"
        );
    }
    if is_in_place && to_pieces != from_pieces {
        // The side that has one piece then has it at the member's own place.
        let (buffer, role) = if to_pieces == 1 { (to, "destination") } else { (from, "source") };
        let member = team.rank();
        first_elements(
            buffer,
            element,
            (member as u128 + 1) * count as u128,
            format_args!(
                "with a count of {count} in place on member {member}, the {role} of `{name}`"
            ),
        )?;
    }
    Ok(is_in_place)
}

/// Checks an all-to-all-v in a team of `size`. Each pair is the data and its counts.
pub fn check_variable_counts(
    size: usize,
    element: ElementType,
    [to, to_counts]: [&UntypedBuffer; 2],
    [from, from_counts]: [&UntypedBuffer; 2],
) -> Result<()> {
    let counts = |name: &'static str, buffer| -> Result<_> {
        let used = first_elements(
            buffer,
            DataType::U64.into(),
            size as u128,
            format_args!("on {size} members, `{name}` of `all_to_all_v`"),
        )?;
        Ok((name, used))
    };
    let data = |name: &'static str, buffer| -> Result<_> {
        let len = element.len_of(buffer, format_args!("`{name}` of `all_to_all_v`"))?;
        Ok((name, addresses(buffer, len * element.size())))
    };
    let written = [data("to", to)?, counts("to_counts", to_counts)?];
    let read = [data("from", from)?, counts("from_counts", from_counts)?];
    // What the kernel writes may overlap nothing else.
    for (index, (name, range)) in written.iter().enumerate() {
        for (other_name, other) in read.iter().chain(&written[index + 1..]) {
            if overlap(range, other) {
                fail!(
                    InvalidInput,
                    "`all_to_all_v` does not work in place, but `{name}` and `{other_name}` overlap"
                );
            }
        }
    }
    Ok(())
}
