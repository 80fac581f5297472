//! The standard set: all-to-all, allgather, broadcast and the reductions.

mod checks;
mod description;
mod operands;
mod options;
mod schedule;
mod sizes;

pub use operands::{Number, Operand, ReduceOp};
pub use options::StandardOptions;

use crate::STANDARD_KERNELS;
use crate::plan::{self, invalid};
use description::Description;
use gin_device::{Kernel, Packet, Pod};
use gin_host::{
    AnyWindow, Buffer, Bytes, Communicator, Grid, Memory, Result, Signals, Stream, Team, Transport,
    Window,
};
use gin_host::{CallCounter, PlanCalls, TypeName};
use gin_standard_kernels::{
    TICKET_BYTES, VariableCall, all_to_all_v, by_direct_packets, by_packets, in_bulk,
    in_direct_bulk,
};
use schedule::{Collective, Request, Schedule};
use sizes::PlanSizes;

/// More blocks than these would only take more signals, or send more messages.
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
    /// The most that a block has on this backend.
    threads: usize,
    signals: Signals,
    /// Each algorithm has mailboxes of its own.
    scratch: Window<u8>,
    packets: Window<Packet>,
    /// Whether this rank's kernels store to every member's mailboxes by themselves.
    maps_mailboxes: bool,
    /// The kernels count their calls and blocks here.
    tickets: Buffer<u64>,
    /// What a call of no elements sends, since each member must still hear from this one.
    filler: Buffer<u32>,
    calls: PlanCalls,
}

impl Standard {
    /// Collective among all ranks of `comm`, each of which gives its own `team`.
    pub fn new(comm: &Communicator, team: &Team, options: &StandardOptions) -> Result<Self> {
        let StandardOptions { sms, scratch_bytes, low_latency_limit } = *options;
        let checked = PlanSizes::check(team.size(), scratch_bytes).and(plan::blocks(comm, sms));
        let own_blocks = plan::check_members_agree(
            comm,
            team,
            StandardOptions { sms: None, ..*options },
            checked,
        )?;
        let reaches = |&rank: &usize| {
            rank == comm.rank() || comm.placement().paths[rank] == Transport::Direct
        };
        let own = (own_blocks, sms.is_some(), team.world_ranks().iter().all(reaches));
        let members = plan::allgather(comm, team, &own)?;
        let is_direct = members.iter().all(|&(.., is_direct)| is_direct);
        let usual = if is_direct { MOST_DIRECT_BLOCKS } else { MOST_PROXIED_BLOCKS };
        let budget = |&(blocks, is_chosen, _): &(usize, bool, _)| {
            if is_chosen { blocks } else { blocks.min(usual) }
        };
        let blocks = members.iter().map(budget).min().unwrap_or(1);
        let sizes = PlanSizes::new(team, is_direct, blocks, scratch_bytes, low_latency_limit);

        comm.load_kernels(&STANDARD_KERNELS)?;
        let signals = comm.reserve_signals(sizes.blocks)?;
        // Sockets reach only host memory, so mailboxes there save a copy at each end. All ranks'
        // copies of a window are in the same kind of memory.
        let is_over_tcp =
            |&rank: &usize| rank != comm.rank() && comm.placement().paths[rank] == Transport::Tcp;
        let uses_tcp = plan::on_any_rank(comm, team.world_ranks().iter().any(is_over_tcp))?;
        let memory = if uses_tcp { Memory::Host } else { Memory::Device };
        let scratch = comm.window_in(memory, sizes.scratch_bytes())?;
        let packets = comm.window_in(memory, sizes.packets())?;
        let maps_mailboxes = team
            .world_ranks()
            .iter()
            .all(|&rank| packets.is_mapped(rank) && scratch.is_mapped(rank));
        let own_memory = || Ok((comm.buffer(1)?, comm.buffer(1)?));
        let (tickets, filler) = plan::share_outcome(comm, own_memory())?;
        let calls =
            plan::share_outcome(comm, comm.plan_calls(team, CallCounter::word(&tickets, 0)))?;
        let team = team.clone();
        let threads = plan::threads(comm, usize::MAX);
        Ok(Self {
            team,
            sizes,
            threads,
            signals,
            scratch,
            packets,
            maps_mailboxes,
            tickets,
            filler,
            calls,
        })
    }

    /// Sends piece `m` of `from` to member `m`, and stores what member `m` sends as piece `m` of
    /// `to`. Pieces have `count` elements.
    pub fn all_to_all<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
    ) -> Result<()> {
        self.queue(stream, Collective::AllToAll, to, from, count)
    }

    /// Sends the next `from_counts[m]` elements of `from` to each member `m` in turn. What arrives is
    /// packed into `to` in the members' order, and its counts are stored in `to_counts`. The kernel
    /// reads the counts, so earlier work on the stream can make them. It does not work in place.
    ///
    /// Bad counts are errors of [`Stream::synchronize`], and the plan stays usable. If a member's add
    /// up to more than its `from` holds, all members get the error and store nothing. If more
    /// arrives than `to` holds, that member alone gets the error, and stores only `to_counts`.
    pub fn all_to_all_v<T: Pod>(
        &self,
        stream: &Stream,
        to: &Buffer<T>,
        to_counts: &Buffer<u64>,
        from: &Buffer<T>,
        from_counts: &Buffer<u64>,
    ) -> Result<()> {
        let Self { team, sizes, signals, scratch, tickets, calls, .. } = self;
        checks::check_variable_counts(team.size(), (to, to_counts), (from, from_counts))?;
        let described = calls.describe(format_args!(
            "`all_to_all_v` of {} ({} bytes each)",
            TypeName::<T>::default(),
            size_of::<T>()
        ));
        let call = VariableCall {
            element_bytes: size_of::<T>(),
            slot: sizes.slot,
            least_share: sizes.least_bulk_share(),
            label: described.label(),
        };
        let grid = self
            .grid::<all_to_all_v>(sizes.blocks)
            .shared_bytes(VariableCall::shared_bytes(team.size()));
        let record = calls.record();
        let to = Bytes(to);
        let from = Bytes(from);
        let args =
            (team, signals, scratch, tickets, record, call, to, to_counts, from, from_counts);
        calls.launch::<all_to_all_v>(stream, &described, grid, args)
    }

    /// Stores the `count` elements of member `m`'s `from` as piece `m` of every member's `to`. In
    /// place, each member's elements are already in its own piece.
    pub fn all_gather<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
    ) -> Result<()> {
        self.queue(stream, Collective::AllGather, to, from, count)
    }

    /// Copies the first `count` elements of member `root`'s `data` to every other member's.
    pub fn broadcast<T: Pod>(
        &self,
        stream: &Stream,
        data: &impl Operand<T>,
        count: usize,
        root: usize,
    ) -> Result<()> {
        let size = self.team.size();
        if root >= size {
            return Err(invalid(format_args!(
                "the root of a broadcast is member {root}, but the team has {size} members"
            )));
        }
        self.queue(stream, Collective::Broadcast { root }, data, data, count)
    }

    /// Combines piece `m` of every member's `from` into member `m`'s `to`. Pieces have `count`
    /// elements. In place, each member's result replaces its own piece.
    pub fn reduce_scatter<T: Number>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
        op: ReduceOp,
    ) -> Result<()> {
        self.queue(stream, Collective::ReduceScatter(op.of::<T>()), to, from, count)
    }

    /// Combines the first `count` elements of every member's `from` into every member's `to`.
    pub fn all_reduce<T: Number>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
        op: ReduceOp,
    ) -> Result<()> {
        self.queue(stream, Collective::AllReduce(op.of::<T>()), to, from, count)
    }

    fn grid<K: Kernel>(&self, blocks: usize) -> Grid {
        Grid::new(blocks, self.threads.min(K::MAX_THREADS)).independent_blocks()
    }

    fn queue<T: Pod>(
        &self,
        stream: &Stream,
        collective: Collective,
        to: &impl Operand<T>,
        from: &impl Operand<T>,
        count: usize,
    ) -> Result<()> {
        let Self { team, signals, scratch, packets, tickets, filler, calls, .. } = self;
        let (to, to_window) = to.views();
        let (from, from_window) = from.views();
        let is_in_place =
            checks::check_fixed_counts(collective, team.size(), count, to.into(), from.into())?;
        let windows = to_window.zip(from_window);
        let len = count * size_of::<T>();
        let request = Request { collective, len, is_in_place, has_windows: windows.is_some() };
        let Schedule { uses_packets, blocks, mut call } = request.schedule(&self.sizes);
        let windows = windows.filter(|_| call.tries_windows != 0);
        let label = &calls.describe(format_args!("{}", Description { collective, count, windows }));
        call.label = label.label();

        let record = calls.record();
        if uses_packets {
            let is_direct = self.maps_mailboxes && count != 0;
            let threads = self.threads.min(if is_direct {
                by_direct_packets::MAX_THREADS
            } else {
                by_packets::MAX_THREADS
            });
            call.split_packets(team.size(), threads);
            let grid = Grid::new(blocks, threads)
                .independent_blocks()
                .shared_bytes(team.size() * call.share + TICKET_BYTES);
            if count == 0 {
                let args = (team, packets, tickets, record, call, Bytes(filler), Bytes(filler));
                return calls.launch::<by_packets>(stream, label, grid, args);
            }
            let args = (team, packets, tickets, record, call, Bytes(to), Bytes(from));
            if is_direct {
                return calls.launch::<by_direct_packets>(stream, label, grid, args);
            }
            return calls.launch::<by_packets>(stream, label, grid, args);
        }
        let (a, b): (&dyn AnyWindow, &dyn AnyWindow) = match windows {
            Some((to, from)) => (to, from),
            None => (scratch, scratch),
        };
        let to = Bytes(to);
        let from = Bytes(from);
        let args = (team, signals, scratch, tickets, record, call, to, from, a, b);
        let grid = self.grid::<in_bulk>(blocks).shared_bytes(TICKET_BYTES);
        match self.maps_mailboxes {
            true => calls.launch::<in_direct_bulk>(stream, label, grid, args),
            false => calls.launch::<in_bulk>(stream, label, grid, args),
        }
    }
}
