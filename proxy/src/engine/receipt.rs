//! Receipts: a kernel's request to be told when one particular descriptor is complete. Counters and
//! `flush_peer` are built on them.

use crate::control_block::ControlBlock;
use gin_device::abi::{COUNTER_SHIFT, Descriptor, REJECTED, flag};

/// Why an operation was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The proxy refused this descriptor or an earlier one.
    Refused,
    /// The connection to this rank has failed.
    Unreachable(usize),
}

/// A notification that is due once its lane has completed everything up to its ticket. Few
/// descriptors have one, and the others pay nothing for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub ticket: u64,
    pub peer: usize,
    /// The counter to increment.
    pub counter: Option<usize>,
    /// Whether a `flush_peer` waits for it.
    pub published: bool,
    pub loss: Option<Loss>,
}

impl Receipt {
    /// The flags with which a descriptor asks for a receipt.
    pub(super) const FLAGS: u8 = flag::COUNTED | flag::PUBLISHED;

    /// Splits a descriptor into the operation without its counter, and the receipt if it asks for
    /// one. Neither is checked.
    pub(super) fn detach(ticket: u64, descriptor: &Descriptor) -> (Descriptor, Option<Self>) {
        let mut rest = *descriptor;
        let counter = (descriptor.flags & flag::COUNTED != 0).then(|| {
            rest.operand &= (1 << COUNTER_SHIFT) - 1;
            (descriptor.operand >> COUNTER_SHIFT) as usize
        });
        let peer = descriptor.peer as usize;
        let published = descriptor.flags & flag::PUBLISHED != 0;
        let receipt = Self { ticket, peer, counter, published, loss: None };
        (rest, (descriptor.flags & Self::FLAGS != 0).then_some(receipt))
    }

    /// Stores the receipt where the kernels look for it.
    pub(super) fn publish(self, control_block: &ControlBlock, context: usize) {
        if let Some(counter) = self.counter {
            let cause = |loss| match loss {
                Loss::Refused => REJECTED,
                Loss::Unreachable(rank) => rank as u64 + 1,
            };
            control_block.count(counter, self.loss.map(cause));
        }
        if self.published {
            control_block.publish_peer_completion(
                context,
                self.peer,
                self.ticket.wrapping_add(1),
                self.loss.is_some(),
            );
        }
    }
}
