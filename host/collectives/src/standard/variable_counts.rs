//! The all-to-alls whose pieces have different lengths. Their counts are on the device, or the host knows them.

use super::checks::{check_host_counts, check_variable_counts};
use super::operands::UntypedOperand;
use super::plan::{Standard, grid};
use crate::element::ElementType;
use gin_device::Kernel;
use gin_host::{Grid, Result, Stream};
use gin_standard_kernels::{
    COUNTS_PER_LAUNCH, DIGEST_SHIFT, MemberGroups, VariableCall, all_to_all_v, direct_all_to_all_v,
    store_counts,
};

impl Standard {
    /// Checks and queues an all-to-all-v. Each pair is the data and its counts.
    pub(super) fn queue_all_to_all_v(
        &self,
        stream: &Stream,
        to: [UntypedOperand; 2],
        from: [UntypedOperand; 2],
        element: ElementType,
    ) -> Result<()> {
        check_variable_counts(self.team.size(), element, to, from)?;
        self.launch_all_to_all_v(stream, to, from, element, None)
    }

    /// Checks and queues an all-to-all whose counts the host knows.
    pub(super) fn queue_all_to_all_uneven(
        &self,
        stream: &Stream,
        (to, to_counts): (UntypedOperand, &[usize]),
        (from, from_counts): (UntypedOperand, &[usize]),
        element: ElementType,
    ) -> Result<()> {
        let size = self.team.size();
        let me = self.team.rank();
        check_host_counts(size, element, (to, to_counts), (from, from_counts))?;
        let [received, sent] = &self.counts;
        let mut digest = 0u64;
        for first in (0..size).step_by(COUNTS_PER_LAUNCH) {
            let mut counts = [[0; 2]; COUNTS_PER_LAUNCH];
            for (member, pair) in (first..size).zip(&mut counts) {
                *pair = [to_counts[member] as u64, from_counts[member] as u64];
                digest = digest.wrapping_add(hash_of_piece(me, member, from_counts[member]));
                digest = digest.wrapping_sub(hash_of_piece(member, me, to_counts[member]));
            }
            let args = (received, sent, first, counts);
            self.calls.launch_without_waits::<store_counts>(stream, Grid::new(1, 1), args)?;
        }
        let to = [to, received.untyped().into()];
        self.launch_all_to_all_v(stream, to, [from, sent.untyped().into()], element, Some(digest))
    }

    /// With a `digest`, `to_counts` has the counts that this rank expects.
    fn launch_all_to_all_v(
        &self,
        stream: &Stream,
        [to, to_counts]: [UntypedOperand; 2],
        [from, from_counts]: [UntypedOperand; 2],
        element: ElementType,
        digest: Option<u64>,
    ) -> Result<()> {
        let Self { team, sizes, signals, packets, scratch, tickets, calls, .. } = self;
        let [to, from] = [to.bytes(), from.bytes()];
        let [to_counts, from_counts] =
            [to_counts, from_counts].map(|it| it.first_bytes(team.size() * size_of::<u64>()));
        let element_bytes = element.size();
        let name = if digest.is_some() { "all_to_all_uneven" } else { "all_to_all_v" };
        let described =
            calls.describe(format_args!("`{name}` of {element} ({element_bytes} bytes each)"));
        // One thread on a CPU sends so little by packets that their round would only delay the slots.
        // A team of one counts as direct even if the rank reaches itself through the proxy.
        let maps_own = team.size() > 1 || packets.untyped().is_mapped(team.world_ranks()[0]);
        let uses_packets = sizes.maps_mailboxes && maps_own && self.threads > 1;
        // Long pieces need all the threads that there are.
        let most_threads = self.threads.min(direct_all_to_all_v::MAX_THREADS);
        let groups = MemberGroups::new(team.size(), usize::MAX, most_threads);
        let call = VariableCall {
            element_bytes,
            slot: sizes.slot,
            least_share: sizes.least_bulk_share(),
            per_channel: VariableCall::per_channel(sizes.blocks),
            most_by_packets: if uses_packets {
                (sizes.packet_limit / element_bytes) as u64
            } else {
                0
            },
            packet_slot: sizes.packet_slot as u32,
            groups,
            digest_mask: if digest.is_some() { u64::MAX << DIGEST_SHIFT } else { 0 },
            digest: digest.unwrap_or(0) << DIGEST_SHIFT,
            label: described.label(),
        };
        let grid = |threads| grid(sizes.blocks, threads, VariableCall::shared_bytes(team.size()));
        let record = calls.record();
        if uses_packets {
            let args =
                (team, packets, scratch, tickets, record, call, to, to_counts, from, from_counts);
            calls.launch::<direct_all_to_all_v>(stream, &described, grid(groups.block_size()), args)
        } else {
            let args =
                (team, signals, scratch, tickets, record, call, to, to_counts, from, from_counts);
            calls.launch::<all_to_all_v>(
                stream,
                &described,
                grid(self.threads.min(all_to_all_v::MAX_THREADS)),
                args,
            )
        }
    }
}

/// A hash whose low bits depend on all of its arguments, and which is the same in every process.
fn hash_of_piece(sender: usize, receiver: usize, count: usize) -> u64 {
    let mut hash = 1u64;
    for word in [sender, receiver, count, 0] {
        hash = (hash ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        hash ^= hash >> 32;
    }
    hash
}
