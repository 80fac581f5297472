//! The plan of the standard collectives: its memory, and the launch of a call.

use super::checks::check_fixed_counts;
use super::description::Description;
use super::limits::TeamLimits;
use super::operands::UntypedOperand;
use super::options::StandardOptions;
use super::schedule::{Algorithm, Collective, Request, Schedule};
use super::sizes::PlanSizes;
use crate::element::ElementType;
use crate::kernels::STANDARD_KERNELS;
use crate::plan::{self, InPlace};
use gin_device::Kernel;
use gin_device::collective::PacketPair;
use gin_host::{
    Buffer, ByteRange, CallCounter, Communicator, DataType, DescribedCall, Grid, PlanCalls, Result,
    Signals, Stream, Team, UntypedBuffer, UntypedWindow, Window,
};
use gin_standard_kernels::{
    MemberGroups, Reduction, TICKET_BYTES, VECTOR_BYTES, VECTORS_IN_FLIGHT, by_direct_packets,
    by_packets, copy_between_windows, in_bulk, in_direct_bulk, reduce_between_windows,
};

/// The default limits on a call's blocks, on the direct path and otherwise. More would only take more signals, or
/// send more messages.
const MOST_BLOCKS: [usize; 2] = [64, 8];

/// A plan for the standard collectives on one team, of any length and type.
///
/// Each call queues one kernel. All members make the same calls in the same order, with the same
/// counts, or [`Stream::synchronize`] fails with [`Mismatch`](gin_host::ErrorKind::Mismatch). A plan's
/// calls run one after another, so use one plan for each stream that runs at once.
///
/// Buffers may be longer than a call needs. If `to` and `from` are the same one, the call works in
/// place. Reductions combine the members in order, so all members, runs, algorithms and paths give
/// the same bits.
///
/// ```
/// use gin_rt::collectives::{ReduceOp, Standard, StandardOptions};
///
/// let sums = gin_rt::run_local(3, &gin_rt::Config::default(), |comm| {
///     let plan = Standard::new(comm, &comm.world()?, &StandardOptions::default())?;
///     let values = comm.buffer_from(&[1.0, comm.rank() as f32])?;
///     plan.all_reduce(comm.stream(), &values, &values, 2, ReduceOp::Sum)?;
///     comm.stream().synchronize()?;
///     values.to_vec()
/// })?;
/// assert_eq!(sums, [[3.0, 3.0]; 3]);
/// # Ok::<(), gin_rt::Error>(())
/// ```
#[derive(Debug)]
pub struct Standard {
    pub(super) team: Team,
    pub(super) sizes: PlanSizes,
    /// The most threads that a block has on this backend.
    pub(super) threads: usize,
    /// One for each channel.
    pub(super) signals: Signals,
    /// The mailboxes of calls in bulk.
    pub(super) scratch: Window<u8>,
    /// The mailboxes of calls by packets.
    pub(super) packets: Window<PacketPair>,
    /// The counter from which the kernels' blocks take their tickets.
    pub(super) tickets: Buffer<u64>,
    /// What an uneven all-to-all receives from each member, and what it sends.
    pub(super) counts: [Buffer<u64>; 2],
    pub(super) calls: PlanCalls,
    in_place: InPlace,
}

impl Standard {
    /// Collective among all ranks of `comm`, each of which gives its own `team`.
    pub fn new(comm: &Communicator, team: &Team, options: &StandardOptions) -> Result<Self> {
        let StandardOptions { sms, scratch_bytes, low_latency_limit } = *options;
        let checked = PlanSizes::check(team.size(), scratch_bytes).and(plan::blocks(comm, sms));
        let common = format!("{:?}", StandardOptions { sms: None, ..*options });
        let own_blocks = plan::check_members_agree(comm, team, "`Standard`", common, checked)?;

        let TeamLimits { blocks, is_direct, is_single_thread, memory } =
            TeamLimits::agree(comm, team, (own_blocks, sms.is_some()), MOST_BLOCKS)?;
        let mut sizes = if is_single_thread {
            PlanSizes::for_single_thread(team, is_direct, scratch_bytes, low_latency_limit)
        } else {
            PlanSizes::new(team, is_direct, blocks, scratch_bytes, low_latency_limit)
        };

        comm.load_kernels(&STANDARD_KERNELS)?;
        let signals = comm.reserve_signals(sizes.blocks)?;
        let scratch = comm.window_in(memory, sizes.scratch_bytes())?;
        let packets = comm.window_in(memory, sizes.packet_pairs())?;
        sizes.maps_mailboxes = is_direct
            && packets.untyped().is_mapped_by_direct_peers()
            && scratch.untyped().is_mapped_by_direct_peers();
        let own_state = || {
            let tickets: Buffer<u64> = comm.buffer(1)?;
            let calls = PlanCalls::new(comm, team, CallCounter::word(&tickets, 0))?;
            Ok((tickets, [comm.buffer(team.size())?, comm.buffer(team.size())?], calls))
        };
        let (tickets, counts, calls) = plan::share_outcome(comm, own_state())?;
        Ok(Self {
            team: team.clone(),
            in_place: InPlace::new(comm),
            sizes,
            threads: if is_single_thread { 1 } else { plan::threads(comm, usize::MAX) },
            signals,
            scratch,
            packets,
            tickets,
            counts,
            calls,
        })
    }

    /// Checks and queues a call of one count that only copies.
    pub(super) fn queue_copy(
        &self,
        stream: &Stream,
        collective: Collective,
        operands: [UntypedOperand; 2],
        count: usize,
        element: ElementType,
    ) -> Result<()> {
        self.queue(stream, (collective, Reduction::default()), operands, count, element)
    }

    /// Checks and queues a call that has an operator.
    pub(super) fn queue_reduction(
        &self,
        stream: &Stream,
        collective: Collective,
        operands: [UntypedOperand; 2],
        count: usize,
        data_type: DataType,
    ) -> Result<()> {
        let reduction =
            collective.operator().map(|op| op.on(data_type, self.team.size())).transpose()?;
        self.queue(
            stream,
            (collective, reduction.unwrap_or_default()),
            operands,
            count,
            data_type.into(),
        )
    }

    /// Later work on `stream` starts only once every member's stream has reached its barrier.
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        let unused = self.tickets.untyped().into();
        self.queue_copy(stream, Collective::Barrier, [unused; 2], 0, DataType::U64.into())
    }

    /// The operands are the destination and the source.
    fn queue(
        &self,
        stream: &Stream,
        (collective, reduction): (Collective, Reduction),
        [to, from]: [UntypedOperand; 2],
        count: usize,
        element: ElementType,
    ) -> Result<()> {
        let Self { team, calls, .. } = self;
        let is_in_place = check_fixed_counts(collective, team, count, element, to, from)?;
        let len = count * element.size();
        self.sizes.check_len(len)?;
        let windows = to.window().zip(from.window()).map(<[_; 2]>::from);
        let windows = windows.filter(|&windows| self.maps_everywhere(windows));
        let offsets = [to.offset(), from.offset()];
        let request = Request {
            collective,
            reduction,
            len,
            is_in_place,
            has_windows: windows.is_some(),
            is_aligned: (offsets[0] | offsets[1]).is_multiple_of(VECTOR_BYTES),
        };
        let mut schedule = request.schedule(&self.sizes);
        let windows = windows.filter(|_| schedule.algorithm == Algorithm::BetweenWindows);
        let description = Description { collective, count, element, windows, offsets };
        let described = calls.describe(format_args!("{description}"));
        schedule.call.label = described.label();

        if schedule.algorithm == Algorithm::Packets {
            self.launch_by_packets(stream, &described, schedule, [to.bytes(), from.bytes()])
        } else if let Some([to_window, from_window]) = windows {
            let to = ByteRange(to_window, to.bytes().1);
            let from = ByteRange(from_window, from.bytes().1);
            self.launch_between_windows(stream, &described, schedule, [to, from])
        } else {
            self.launch_in_bulk(stream, &described, schedule, [to.bytes(), from.bytes()])
        }
    }

    /// Whether every member's kernels reach every member's copy of these windows. All members get the
    /// same answer.
    fn maps_everywhere(&self, [to, from]: [&UntypedWindow; 2]) -> bool {
        // A team of one counts as direct even if the rank reaches itself through the proxy.
        let own_rank = self.team.world_ranks()[self.team.rank()];
        let is_mapped =
            |window: &UntypedWindow| self.in_place.allows(window) && window.is_mapped(own_rank);
        self.sizes.maps_mailboxes && is_mapped(to) && is_mapped(from)
    }

    fn launch_between_windows(
        &self,
        stream: &Stream,
        described: &DescribedCall,
        Schedule { blocks, call, .. }: Schedule,
        [to, from]: [ByteRange<&UntypedWindow>; 2],
    ) -> Result<()> {
        let Self { team, packets, tickets, calls, .. } = self;
        let grid = |most_threads| grid(blocks, self.threads.min(most_threads), TICKET_BYTES);
        let args = (team, packets, tickets, calls.record(), call, to, from);
        if call.reduction.is_some() {
            // One warp holds the meetings. Warps with no data would only compete for issue slots.
            let workers = call.share.div_ceil(VECTORS_IN_FLIGHT * VECTOR_BYTES);
            let threads =
                (32 + workers.next_multiple_of(32)).min(reduce_between_windows::MAX_THREADS);
            calls.launch::<reduce_between_windows>(stream, described, grid(threads), args)
        } else {
            let grid = grid(copy_between_windows::MAX_THREADS);
            calls.launch::<copy_between_windows>(stream, described, grid, args)
        }
    }

    fn launch_by_packets(
        &self,
        stream: &Stream,
        described: &DescribedCall,
        Schedule { blocks, mut call, .. }: Schedule,
        [to, from]: [ByteRange<&UntypedBuffer>; 2],
    ) -> Result<()> {
        let Self { team, sizes, packets, tickets, calls, .. } = self;
        let most_threads = match sizes.maps_mailboxes {
            true => by_direct_packets::MAX_THREADS,
            false => by_packets::MAX_THREADS,
        };
        call.groups = MemberGroups::new(team.size(), call.share, self.threads.min(most_threads));
        let grid = grid(blocks, call.groups.block_size(), TICKET_BYTES + team.size() * call.share);
        let args = (team, packets, tickets, calls.record(), call, to, from);
        if sizes.maps_mailboxes {
            calls.launch::<by_direct_packets>(stream, described, grid, args)
        } else {
            calls.launch::<by_packets>(stream, described, grid, args)
        }
    }

    fn launch_in_bulk(
        &self,
        stream: &Stream,
        described: &DescribedCall,
        Schedule { algorithm, blocks, call }: Schedule,
        [to, from]: [ByteRange<&UntypedBuffer>; 2],
    ) -> Result<()> {
        let Self { team, signals, packets, scratch, tickets, calls, .. } = self;
        let grid = |most_threads| grid(blocks, self.threads.min(most_threads), TICKET_BYTES);
        let record = calls.record();
        if algorithm == Algorithm::DirectSlots {
            let args = (team, packets, scratch, tickets, record, call, to, from);
            calls.launch::<in_direct_bulk>(
                stream,
                described,
                grid(in_direct_bulk::MAX_THREADS),
                args,
            )
        } else {
            let args = (team, signals, scratch, tickets, record, call, to, from);
            calls.launch::<in_bulk>(stream, described, grid(in_bulk::MAX_THREADS), args)
        }
    }
}

/// The blocks take their channels by ticket, so they need not all fit on the GPU at once.
pub(super) fn grid(blocks: usize, threads: usize, shared_bytes: usize) -> Grid {
    Grid::new(blocks, threads).shared_bytes(shared_bytes).independent_blocks()
}
