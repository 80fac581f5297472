//! The plan for sends and receives between two members.

use super::limits::TeamLimits;
use super::operands::{Operand, UntypedOperand};
use super::sizes::{LEAST_PROXIED_SHARE, PlanSizes};
use super::transfers::{Transfer, check_transfers};
use crate::kernels::STANDARD_KERNELS;
use crate::plan;
use gin_device::{Kernel, Pod};
use gin_host::{
    Buffer, CallCounter, Communicator, DataType, Grid, Listed, PlanCalls, Result, Signals, Stream,
    Team, Window,
};
use gin_standard_kernels::{
    Batch, Envelope, HEADER_BYTES, LINE_BYTES, SLOTS_PER_LANE, TRANSFERS_PER_LAUNCH,
    point_to_point_signals, send_and_receive,
};

/// The default limits on a call's blocks, on the direct path and otherwise. They are low because every block sends
/// a signal for every message.
const MOST_BLOCKS: [usize; 2] = [16, 2];
/// On the direct path, a message gets one more block for each this many bytes.
const LEAST_DIRECT_SHARE: usize = 16 << 10;
/// A longer slot would save little, since this one takes about as long to copy as to signal.
const MOST_SLOT_BYTES: usize = 256 << 10;

/// The settings of a [`PointToPoint`] plan. A team's members give the same, except for `sms`.
#[derive(Clone, Debug)]
#[must_use]
pub struct PointToPointOptions {
    sms: Option<usize>,
    scratch_bytes: usize,
}

impl Default for PointToPointOptions {
    fn default() -> Self {
        Self { sms: None, scratch_bytes: 8 << 20 }
    }
}

impl PointToPointOptions {
    /// The SMs that a call occupies. By default that is this rank's share of its GPU, but at most 16, or 2 if the
    /// team needs the proxy.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// The memory through which messages pass, a part at a time: by default at most 8 MiB, and at least 1 KiB for each member.
    pub fn scratch_bytes(self, bytes: usize) -> Self {
        Self { scratch_bytes: bytes, ..self }
    }
}

/// A plan for sends and receives within one team. A transfer involves only its two members.
///
/// The messages from one member to another are received in the order in which they were sent. A receive whose
/// count, type or tag differs from its message's drops that message, and [`Stream::synchronize`] fails with
/// [`Mismatch`](gin_host::ErrorKind::Mismatch). So does the sender's, after that send or a later transfer with the
/// same member.
///
/// A plan's calls run one after another, and a long send ends only once its receive is running. So, as in NCCL,
/// transfers that wait for each other must be in one [`batch`](Self::batch).
///
/// ```
/// use gin_rt::collectives::{PointToPoint, PointToPointOptions, Transfer};
///
/// let received = gin_rt::run_local(3, &gin_rt::Config::default(), |comm| {
///     let plan = PointToPoint::new(comm, &comm.world()?, &PointToPointOptions::default())?;
///     let [from, to] = [comm.buffer_from(&[comm.rank() as u32])?, comm.buffer(1)?];
///     let [next, previous] = [(comm.rank() + 1) % 3, (comm.rank() + 2) % 3];
///     plan.batch(comm.stream(), &[Transfer::send(&from, 1, next), Transfer::receive(&to, 1, previous)])?;
///     comm.stream().synchronize()?;
///     to.to_vec()
/// })?;
/// assert_eq!(received, [[2], [0], [1]]);
/// # Ok::<(), gin_rt::Error>(())
/// ```
#[derive(Debug)]
pub struct PointToPoint {
    team: Team,
    grid: Grid,
    /// The kernel's parameters for a batch with no transfers.
    empty_batch: Batch,
    signals: Signals,
    inboxes: Window<u8>,
    /// The sources of puts, if any member needs them.
    outboxes: Window<u8>,
    /// The counter from which the kernel's blocks take their tickets.
    tickets: Buffer<u64>,
    /// The slots that each channel has received from each member, and sent to it.
    rounds: Buffer<u64>,
    calls: PlanCalls,
}

impl PointToPoint {
    /// Collective among all ranks of `comm`, each of which gives its own `team`.
    pub fn new(comm: &Communicator, team: &Team, options: &PointToPointOptions) -> Result<Self> {
        let PointToPointOptions { sms, scratch_bytes } = *options;
        let size = team.size();
        let checked = PlanSizes::check(size, scratch_bytes).and(plan::blocks(comm, sms));
        let common = format!("{:?}", PointToPointOptions { sms: None, ..*options });
        let own_blocks = plan::check_members_agree(comm, team, "`PointToPoint`", common, checked)?;
        let limits = TeamLimits::agree(comm, team, (own_blocks, sms.is_some()), MOST_BLOCKS)?;

        let inbox_bytes = if limits.is_direct { scratch_bytes } else { scratch_bytes / 2 };
        let per_mailbox = inbox_bytes / (SLOTS_PER_LANE * size);
        let blocks = limits.blocks.min(per_mailbox / (HEADER_BYTES + LINE_BYTES));
        let slot =
            (per_mailbox / blocks - HEADER_BYTES).min(MOST_SLOT_BYTES) / LINE_BYTES * LINE_BYTES;
        let threads = if limits.is_single_thread {
            1
        } else {
            plan::threads(comm, send_and_receive::MAX_THREADS)
        };
        let least_share = if limits.is_direct { LEAST_DIRECT_SHARE } else { LEAST_PROXIED_SHARE };

        comm.load_kernels(&STANDARD_KERNELS)?;
        let signals = comm.reserve_signals(point_to_point_signals(blocks))?;
        let bytes = SLOTS_PER_LANE * size * blocks * (HEADER_BYTES + slot);
        let inboxes = comm.window_in(limits.memory, bytes)?;
        let maps_all = team.world_ranks().iter().all(|&rank| inboxes.untyped().is_mapped(rank));
        let outboxes = comm.window_in(limits.memory, if maps_all { 0 } else { bytes })?;
        let own_state = || {
            let tickets: Buffer<u64> = comm.buffer(1)?;
            let calls = PlanCalls::new(comm, team, CallCounter::word(&tickets, 0))?;
            Ok((tickets, comm.buffer(2 * size * blocks)?, calls))
        };
        let (tickets, rounds, calls) = plan::share_outcome(comm, own_state())?;
        Ok(Self {
            team: team.clone(),
            grid: Grid::new(blocks, threads).shared_bytes(Batch::SHARED_BYTES).independent_blocks(),
            empty_batch: Batch { slot, least_share: least_share.min(slot), ..Batch::default() },
            signals,
            inboxes,
            outboxes,
            tickets,
            rounds,
            calls,
        })
    }

    /// Sends the first `count` elements of `from` to `member`.
    pub fn send<T: Pod>(
        &self,
        stream: &Stream,
        from: &impl Operand<T>,
        count: usize,
        member: usize,
    ) -> Result<()> {
        self.batch(stream, &[Transfer::send(from, count, member)])
    }

    /// Receives `count` elements from `member` into `to`.
    pub fn receive<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl Operand<T>,
        count: usize,
        member: usize,
    ) -> Result<()> {
        self.batch(stream, &[Transfer::receive(to, count, member)])
    }

    /// [`send`](Self::send) of elements of `data_type`.
    pub fn send_untyped(
        &self,
        stream: &Stream,
        from: UntypedOperand,
        count: usize,
        data_type: DataType,
        member: usize,
    ) -> Result<()> {
        self.batch(stream, &[Transfer::send_untyped(from, count, data_type, member)])
    }

    /// [`receive`](Self::receive) of elements of `data_type`.
    pub fn receive_untyped(
        &self,
        stream: &Stream,
        to: UntypedOperand,
        count: usize,
        data_type: DataType,
        member: usize,
    ) -> Result<()> {
        self.batch(stream, &[Transfer::receive_untyped(to, count, data_type, member)])
    }

    /// Queues transfers that progress together, like those of an NCCL group. A member may send to itself.
    ///
    /// More than 32 take several launches, in an order that all members' batches share.
    pub fn batch(&self, stream: &Stream, transfers: &[Transfer]) -> Result<()> {
        check_transfers(transfers, self.team.size())?;
        if transfers.len() <= TRANSFERS_PER_LAUNCH {
            return self.launch(stream, transfers);
        }
        let mut launch = Vec::with_capacity(TRANSFERS_PER_LAUNCH);
        for step in self.in_steps(transfers).chunk_by(|a, b| a.0 == b.0) {
            if launch.len() + step.len() > TRANSFERS_PER_LAUNCH {
                self.launch(stream, &launch)?;
                launch.clear();
            }
            launch.extend(step.iter().map(|&(_, transfer)| transfer));
        }
        self.launch(stream, &launch)
    }

    /// Sorts transfers into the steps of a pairwise exchange: by the message's number in its lane, and then by the
    /// sum of its two members, modulo the team's size.
    ///
    /// Both members find the same step, so the earliest unfinished one is running on all of them. A step has a send to
    /// one member and the receive from it, so a reply is never awaited before its request is sent.
    fn in_steps<'a>(&self, transfers: &[Transfer<'a>]) -> Vec<([usize; 2], Transfer<'a>)> {
        let size = self.team.size();
        let mut messages = vec![0; 2 * size];
        let mut steps = Vec::with_capacity(transfers.len());
        for &transfer in transfers {
            let number = &mut messages[lane(&transfer) as usize];
            steps.push(([*number, (self.team.rank() + transfer.member) % size], transfer));
            *number += 1;
        }
        steps.sort_by_key(|&(step, _)| step);
        steps
    }

    fn launch(&self, stream: &Stream, transfers: &[Transfer]) -> Result<()> {
        let Self { team, signals, inboxes, outboxes, tickets, rounds, calls, .. } = self;
        if transfers.is_empty() {
            return Ok(());
        }
        let timeout_ns = stream.kernel_timeout().as_nanos() as u64;
        let mut batch = Batch { count: transfers.len(), timeout_ns, ..self.empty_batch };
        for (index, transfer) in transfers.iter().enumerate() {
            let lane = lane(transfer);
            let mut follows = 0;
            for (place, earlier) in batch.envelopes[..index].iter().enumerate() {
                follows |= u32::from(earlier.lane == lane) << place;
            }
            let Transfer { element, tag, .. } = transfer;
            let described = calls.describe(format_args!("{element} {} {tag}", element.size()));
            batch.envelopes[index] =
                Envelope { signature: described.label().signature, lane, follows };
        }
        let buffers = Listed(transfers.iter().map(Transfer::bytes));
        // The other members need not make a call, so the log of calls has nothing to compare.
        let args = (team, signals, inboxes, outboxes, tickets, rounds, batch, buffers);
        calls.launch_without_waits::<send_and_receive>(stream, self.grid, args)
    }
}

/// See [`Envelope::lane`].
fn lane(transfer: &Transfer) -> u32 {
    2 * transfer.member as u32 + u32::from(transfer.is_send)
}
