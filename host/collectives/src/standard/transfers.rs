//! The sends and receives of a batch, and their checks.

use super::operands::{Operand, UntypedOperand};
use crate::element::ElementType;
use crate::ranges::overlap;
use gin_base::fail;
use gin_device::Pod;
use gin_host::{ByteRange, DataType, Result, UntypedBuffer};
use std::fmt;
use std::ops::Range;

/// One send or receive of a [`PointToPoint::batch`](super::PointToPoint::batch).
#[derive(Clone, Copy)]
#[must_use]
pub struct Transfer<'a> {
    memory: UntypedOperand<'a>,
    count: usize,
    pub(super) element: ElementType,
    pub(super) member: usize,
    pub(super) is_send: bool,
    pub(super) tag: u64,
}

impl<'a> Transfer<'a> {
    /// Sends the first `count` elements of `from` to `member`.
    pub fn send<T: Pod>(from: &'a impl Operand<T>, count: usize, member: usize) -> Self {
        Self {
            element: ElementType::of::<T>(),
            ..Self::send_untyped(from.to_untyped(), count, DataType::U8, member)
        }
    }

    /// Receives `count` elements from `member` into `to`.
    pub fn receive<T: Pod>(to: &'a impl Operand<T>, count: usize, member: usize) -> Self {
        Self { is_send: false, ..Self::send(to, count, member) }
    }

    /// [`send`](Self::send) of elements of `data_type`.
    pub fn send_untyped(
        from: UntypedOperand<'a>,
        count: usize,
        data_type: DataType,
        member: usize,
    ) -> Self {
        Self { memory: from, count, element: data_type.into(), member, is_send: true, tag: 0 }
    }

    /// [`receive`](Self::receive) of elements of `data_type`.
    pub fn receive_untyped(
        to: UntypedOperand<'a>,
        count: usize,
        data_type: DataType,
        member: usize,
    ) -> Self {
        Self { is_send: false, ..Self::send_untyped(to, count, data_type, member) }
    }

    /// A number that the send and its receive must share, which is zero by default. It is only checked, since
    /// messages are matched in order.
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// A kernel's argument for the elements of a transfer that has been checked.
    pub(super) fn bytes(&self) -> ByteRange<&'a UntypedBuffer> {
        self.memory.first_bytes(self.count * self.element.size())
    }

    fn addresses(&self) -> Range<usize> {
        self.memory.address()..self.memory.address() + self.count * self.element.size()
    }
}

impl fmt::Debug for Transfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count, element, member, .. } = self;
        let [verb, direction] = if self.is_send { ["send", "to"] } else { ["receive", "from"] };
        write!(f, "the {verb} of {count} {element} {direction} member {member}")
    }
}

/// Checks the transfers of a batch in a team of `size`.
pub fn check_transfers(transfers: &[Transfer], size: usize) -> Result<()> {
    for (index, transfer) in transfers.iter().enumerate() {
        if transfer.member >= size {
            fail!(InvalidInput, "{transfer:?} is outside the team, which has {size} members");
        }
        transfer.memory.first_elements(
            transfer.element,
            transfer.count as u128,
            format_args!("{transfer:?}"),
        )?;
        for earlier in &transfers[..index] {
            if !(earlier.is_send && transfer.is_send)
                && overlap(&earlier.addresses(), &transfer.addresses())
            {
                fail!(InvalidInput, "in one batch, {earlier:?} and {transfer:?} overlap");
            }
        }
    }
    Ok(())
}
