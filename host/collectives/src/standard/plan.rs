//! The plan of the standard collectives: its memory, and the launch of a call.

use super::checks::{check_fixed_counts, check_variable_counts};
use super::description::Description;
use super::operands::UntypedOperand;
use super::options::StandardOptions;
use super::schedule::{Algorithm, Collective, Request, Schedule};
use super::sizes::PlanSizes;
use crate::element::ElementType;
use crate::kernels::STANDARD_KERNELS;
use crate::plan::{self, InPlace};
use gin_base::fail;
use gin_device::Kernel;
use gin_device::collective::PacketPair;
use gin_host::{
    Backend, Buffer, CallCounter, Communicator, DescribedCall, Grid, Memory, PlanCalls, Result,
    Signals, Stream, Team, Transport, UntypedBuffer, UntypedWindow, Window,
};
use gin_standard_kernels::{
    MemberGroups, TICKET_BYTES, VECTOR_BYTES, VECTORS_IN_FLIGHT, VariableCall, all_to_all_v,
    by_direct_packets, by_packets, copy_between_windows, direct_all_to_all_v, in_bulk,
    in_direct_bulk, reduce_between_windows,
};
use serde::{Deserialize, Serialize};

/// The default limits on a call's blocks. More would only take more signals, or send more messages.
const MOST_DIRECT_BLOCKS: usize = 64;
const MOST_PROXIED_BLOCKS: usize = 8;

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
    team: Team,
    sizes: PlanSizes,
    /// The most threads that a block has on this backend.
    threads: usize,
    /// One for each channel.
    signals: Signals,
    /// The mailboxes of calls in bulk.
    scratch: Window<u8>,
    /// The mailboxes of calls by packets.
    packets: Window<PacketPair>,
    /// The counter from which the kernels' blocks take their tickets.
    tickets: Buffer<u64>,
    calls: PlanCalls,
    in_place: InPlace,
}

/// What a member tells the others, so that all use the same number of blocks and the same algorithms.
#[derive(Serialize, Deserialize)]
struct MemberLimits {
    blocks: usize,
    /// Whether the application has chosen that number, which the defaults then do not limit.
    is_chosen: bool,
    /// Whether it reaches every other member on the direct path.
    is_direct: bool,
}

impl Standard {
    /// Collective among all ranks of `comm`, each of which gives its own `team`.
    pub fn new(comm: &Communicator, team: &Team, options: &StandardOptions) -> Result<Self> {
        let StandardOptions { sms, scratch_bytes, low_latency_limit } = *options;
        let checked = PlanSizes::check(team.size(), scratch_bytes).and(plan::blocks(comm, sms));
        let common = format!("{:?}", StandardOptions { sms: None, ..*options });
        let own_blocks = plan::check_members_agree(comm, team, "`Standard`", common, checked)?;

        let mut paths = Vec::new();
        for &rank in team.world_ranks().iter().filter(|&&rank| rank != comm.rank()) {
            paths.push(comm.placement().paths[rank]);
        }
        let own_limits = MemberLimits {
            blocks: own_blocks,
            is_chosen: sms.is_some(),
            is_direct: paths.iter().all(|&path| path == Transport::Direct),
        };
        let members = plan::allgather(comm, team, own_limits)?;
        let is_direct = members.iter().all(|member| member.is_direct);
        let most_by_default = if is_direct { MOST_DIRECT_BLOCKS } else { MOST_PROXIED_BLOCKS };
        let mut blocks = own_blocks;
        for member in &members {
            blocks = blocks.min(member.blocks);
            if !member.is_chosen {
                blocks = blocks.min(most_by_default);
            }
        }
        // A kernel on the CPU has one core, on which further threads would only take turns. A plan that is
        // told its SMs keeps a GPU's grid, as it does in the simulator.
        let is_single_thread = comm.placement().backend == Backend::Cpu
            && !members.iter().any(|member| member.is_chosen);
        let mut sizes = if is_single_thread {
            PlanSizes::for_single_thread(team, is_direct, scratch_bytes, low_latency_limit)
        } else {
            PlanSizes::new(team, is_direct, blocks, scratch_bytes, low_latency_limit)
        };

        comm.load_kernels(&STANDARD_KERNELS)?;
        let signals = comm.reserve_signals(sizes.blocks)?;
        // Sockets reach only host memory, so mailboxes there save a copy at each end. All ranks'
        // copies of a window must be in the same kind of memory.
        let uses_tcp = plan::on_any_rank(comm, paths.contains(&Transport::Tcp))?;
        let memory = if uses_tcp { Memory::Host } else { Memory::Device };
        let scratch = comm.window_in(memory, sizes.scratch_bytes())?;
        let packets = comm.window_in(memory, sizes.packet_pairs())?;
        sizes.maps_mailboxes = is_direct
            && packets.untyped().is_mapped_by_direct_peers()
            && scratch.untyped().is_mapped_by_direct_peers();
        let tickets: Buffer<u64> = plan::share_outcome(comm, comm.buffer(1))?;
        let counter = CallCounter::word(&tickets, 0);
        let calls = plan::share_outcome(comm, PlanCalls::new(comm, team, counter))?;
        Ok(Self {
            team: team.clone(),
            in_place: InPlace::new(comm),
            sizes,
            threads: if is_single_thread { 1 } else { plan::threads(comm, usize::MAX) },
            signals,
            scratch,
            packets,
            tickets,
            calls,
        })
    }

    /// Checks and queues any call but all-to-all-v.
    pub(super) fn queue(
        &self,
        stream: &Stream,
        collective: Collective,
        to: UntypedOperand,
        from: UntypedOperand,
        count: usize,
        element: ElementType,
    ) -> Result<()> {
        let Self { team, calls, .. } = self;
        let size = team.size();
        if let Collective::Broadcast { root } = collective
            && root >= size
        {
            fail!(
                InvalidInput,
                "the root of a broadcast is member {root}, but the team has {size} members"
            );
        }
        let windows =
            to.window().zip(from.window()).filter(|&(to, from)| self.maps_everywhere([to, from]));
        let to = to.buffer();
        let from = from.buffer();
        let is_in_place = check_fixed_counts(collective, team, count, element, to, from)?;
        let len = count * element.size();
        let request = Request { collective, len, is_in_place, has_windows: windows.is_some() };
        let mut schedule = request.schedule(&self.sizes);
        let windows = windows.filter(|_| schedule.algorithm == Algorithm::BetweenWindows);
        let description = Description { collective, count, element, windows };
        let described = calls.describe(format_args!("{description}"));
        schedule.call.label = described.label();

        if schedule.algorithm == Algorithm::Packets {
            self.launch_by_packets(stream, &described, schedule, [to, from])
        } else if let Some((to, from)) = windows {
            self.launch_between_windows(stream, &described, schedule, [to, from])
        } else {
            self.launch_in_bulk(stream, &described, schedule, [to, from])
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
        [to, from]: [&UntypedWindow; 2],
    ) -> Result<()> {
        let Self { team, packets, tickets, calls, .. } = self;
        let grid = |most_threads| grid(blocks, self.threads.min(most_threads), TICKET_BYTES);
        let args = (team, packets, tickets, calls.record(), call, to, from);
        if call.first.reduction.is_some() {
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
        [to, from]: [&UntypedBuffer; 2],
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
        Schedule { blocks, call, .. }: Schedule,
        [to, from]: [&UntypedBuffer; 2],
    ) -> Result<()> {
        let Self { team, sizes, signals, packets, scratch, tickets, calls, .. } = self;
        let grid = |most_threads| grid(blocks, self.threads.min(most_threads), TICKET_BYTES);
        let record = calls.record();
        if sizes.maps_mailboxes {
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

    /// Checks and queues an all-to-all-v. Each pair is the data and its counts.
    pub(super) fn queue_all_to_all_v(
        &self,
        stream: &Stream,
        [to, to_counts]: [&UntypedBuffer; 2],
        [from, from_counts]: [&UntypedBuffer; 2],
        element: ElementType,
    ) -> Result<()> {
        let Self { team, sizes, signals, packets, scratch, tickets, calls, .. } = self;
        check_variable_counts(team.size(), element, [to, to_counts], [from, from_counts])?;
        let element_bytes = element.size();
        let described = calls
            .describe(format_args!("`all_to_all_v` of {element} ({element_bytes} bytes each)"));
        // One thread on a CPU sends so little by packets that their round would only delay the slots.
        let uses_packets = sizes.maps_mailboxes && self.threads > 1;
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

/// The blocks take their channels by ticket, so they need not all fit on the GPU at once.
fn grid(blocks: usize, threads: usize, shared_bytes: usize) -> Grid {
    Grid::new(blocks, threads).shared_bytes(shared_bytes).independent_blocks()
}
