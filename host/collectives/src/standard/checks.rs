//! The checks that the host makes of a call's buffers: their lengths, and whether they overlap.

use super::operands::UntypedOperand;
use super::schedule::Collective;
use crate::element::ElementType;
use crate::ranges::overlap;
use gin_base::fail;
use gin_host::{DataType, Result, Team};

/// Checks a call with `count` elements in each piece. Returns whether the call is in place with operands that start
/// together. If one of them has a single piece, that then lies at the member's own place.
pub fn check_fixed_counts(
    collective: Collective,
    team: &Team,
    count: usize,
    element: ElementType,
    to: UntypedOperand,
    from: UntypedOperand,
) -> Result<bool> {
    let name = collective.name();
    let size = team.size();
    let member = team.rank();
    if let Some(root) = collective.root()
        && root >= size
    {
        fail!(
            InvalidInput,
            "the root of a {name} is member {root}, but the team has {size} members"
        );
    }
    let [to_pieces, from_pieces] = collective.pieces(size, member);
    let used = |operand: UntypedOperand, pieces: usize, role: &str| {
        operand.first_elements(
            element,
            pieces as u128 * count as u128,
            format_args!("with a count of {count} on {size} members, the {role} of `{name}`"),
        )
    };
    let read = used(from, from_pieces, "source")?;
    let written = used(to, to_pieces, "destination")?;
    if !overlap(&written, &read) {
        return Ok(false);
    }
    let (single, pieces) = if to_pieces == 1 { (&written, &read) } else { (&read, &written) };
    if to_pieces != from_pieces && single.start == pieces.start + member * single.len() {
        return Ok(false); // The kernels need not know, since they copy nothing onto itself.
    }
    if to_pieces != from_pieces && (to.has_offset() || from.has_offset()) {
        fail!(
            InvalidInput,
            "the source and the destination of `{name}` overlap, but the shorter is not piece {member} of the longer"
        );
    }
    if written.start != read.start {
        fail!(
            InvalidInput,
            "the source and the destination of `{name}` overlap, but do not start together"
        );
    }
    if to_pieces != from_pieces {
        let (operand, role) = if to_pieces == 1 { (to, "destination") } else { (from, "source") };
        operand.first_elements(
            element,
            (member as u128 + 1) * count as u128,
            format_args!(
                "with a count of {count} in place on member {member}, the {role} of `{name}`"
            ),
        )?;
    }
    Ok(true)
}

/// Checks an all-to-all-v in a team of `size`. Each pair is the data and its counts.
pub fn check_variable_counts(
    size: usize,
    element: ElementType,
    [to, to_counts]: [UntypedOperand; 2],
    [from, from_counts]: [UntypedOperand; 2],
) -> Result<()> {
    let counts = |name: &'static str, counts: UntypedOperand| -> Result<_> {
        let used = counts.first_elements(
            DataType::U64.into(),
            size as u128,
            format_args!("on {size} members, `{name}` of `all_to_all_v`"),
        )?;
        if !counts.offset().is_multiple_of(size_of::<u64>()) {
            fail!(InvalidInput, "`{name}` of `all_to_all_v` is not aligned to 8 bytes");
        }
        Ok((name, used))
    };
    let data = |name: &'static str, data: UntypedOperand| -> Result<_> {
        let len = data.len(element, format_args!("`{name}` of `all_to_all_v`"))?;
        Ok((name, data.address()..data.address() + len * element.size()))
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

/// Checks an uneven all-to-all in a team of `size`. Each pair is the data and its counts.
pub fn check_host_counts(
    size: usize,
    element: ElementType,
    to: (UntypedOperand, &[usize]),
    from: (UntypedOperand, &[usize]),
) -> Result<()> {
    let used = |name: &str, (data, counts): (UntypedOperand, &[usize])| {
        if counts.len() != size {
            fail!(
                InvalidInput,
                "`{name}_counts` of `all_to_all_uneven` has {} counts, but the team has {size} members",
                counts.len()
            );
        }
        let total = counts.iter().map(|&count| count as u128).sum();
        data.first_elements(
            element,
            total,
            format_args!("with these counts, `{name}` of `all_to_all_uneven`"),
        )
    };
    if overlap(&used("to", to)?, &used("from", from)?) {
        fail!(
            InvalidInput,
            "`all_to_all_uneven` does not work in place, but `to` and `from` overlap"
        );
    }
    Ok(())
}
