//! The sender's side of one lane: it runs, loses its connection, reads back and replays.

use super::journal::{Journal, SignalWords};
use super::message::Notice;
use crate::error::{DEVICE_FAILED, FLUSHED, RESPONSE_TIMED_OUT, RETRIES_EXCEEDED, Route, Status};
use crate::transport::{Completion, Place, RequestId, SIGNAL_SLOT, Work};

/// A lane that has lost this many connections in a row, with nothing completed, has failed.
const MAX_LOSSES: u8 = 5;

/// What a lane needs of its connection and its broker. None of it is on the hot path.
pub trait LaneIo {
    type Connection;

    /// Starts a request, and asks for its completion.
    fn post(&mut self, sequence: u32, work: Work) -> Result<(), Status>;
    /// Starts a read of one of the peer's words, likewise. Its sequence number means nothing.
    fn read_word(&mut self, from: Place) -> Result<(), Status>;
    /// What that read, which has completed, found.
    fn word(&self) -> u64;
    /// The connection sends nothing more, and touches no more memory here.
    fn stop(&mut self);
    /// Has the broker answer with `Connected` or `NoPath`. With `avoid_path`, this path is the last choice.
    fn ask_to_move(&mut self, avoid_path: bool);
    fn adopt(&mut self, connection: Self::Connection);
    /// The lane runs again, after `cause` or because it was called home.
    fn moved(&mut self, cause: Option<&LossCause>);
    fn route(&self) -> Route;
}

/// How a connection was lost.
#[derive(Clone, Debug)]
pub struct LossCause {
    pub status: Status,
    pub vendor_error: u32,
    pub route: Route,
    /// The request that failed, unless the news came another way.
    pub work: Option<Work>,
    sequence: Option<u32>,
}

enum State {
    Running,
    /// Completes what it has posted before it goes home, so that nothing is in doubt.
    Draining,
    /// Waits for the broker.
    Moving,
    /// Has a new connection, these words, and a read of that one outstanding.
    ReadingBack(SignalWords, u64),
    /// Found no path while it had nothing to send. The next request tries again.
    Dormant,
    Failed,
}

pub struct Lane {
    state: State,
    journal: Journal,
    epoch: u32,
    can_move: bool,
    /// Connections lost since a request last completed.
    losses: u8,
    /// The first of those, which is the one to report.
    cause: Option<Box<LossCause>>,
    /// Whether the move under way follows a loss.
    follows_loss: bool,
}

impl Lane {
    /// No other lane may add to this one's signal words, which start at zero.
    pub fn new(depth: u32, can_move: bool) -> Self {
        Self {
            state: State::Running,
            journal: Journal::new(depth, can_move),
            epoch: 0,
            can_move,
            losses: 0,
            cause: None,
            follows_loss: false,
        }
    }

    /// The epoch of the connection that it last adopted.
    #[inline]
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Whether its connection may yet complete something.
    #[inline]
    pub fn expects_completions(&self) -> bool {
        self.journal.has_posted()
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed)
    }

    /// Where it failed, if it has.
    pub fn failed_route(&self) -> Option<&Route> {
        let cause = self.cause.as_ref().filter(|_| self.has_failed());
        cause.map(|cause| &cause.route)
    }

    /// Takes a request if the lane is running, and returns the sequence number with which the caller
    /// must post it. Otherwise it is for `hold`.
    #[inline(always)]
    pub fn admit(&mut self, id: RequestId, work: Work) -> Option<u32> {
        matches!(self.state, State::Running).then(|| self.journal.post(id, work))
    }

    #[cold]
    pub fn hold(&mut self, io: &mut impl LaneIo, id: RequestId, work: Work, out: &mut Completions) {
        self.journal.hold(id, work);
        match self.state {
            State::Failed => self.report_failure(out),
            State::Dormant => self.ask_to_move(io, false),
            _ => {}
        }
    }

    /// Notes a request that goes another way while this lane is idle, since it may add to a word.
    #[inline]
    pub fn note_staged(&mut self, work: Work) {
        if let Work::Add { to: Place { slot: SIGNAL_SLOT, offset }, amount, .. } = work {
            self.journal.count(offset, amount);
        }
    }

    /// Takes a successful completion. Returns whether `advance` must follow.
    #[inline]
    #[must_use]
    pub fn succeeded(&mut self, epoch: u32, sequence: u32, out: &mut Completions) -> bool {
        if epoch != self.epoch {
            return false;
        }
        match self.state {
            State::ReadingBack(..) => true,
            State::Running | State::Draining => {
                if self.journal.retire(sequence, out) && self.losses > 0 {
                    (self.losses, self.cause) = (0, None);
                }
                matches!(self.state, State::Draining)
            }
            _ => {
                self.journal.retire(sequence, out);
                false
            }
        }
    }

    #[cold]
    pub fn advance(&mut self, io: &mut impl LaneIo, out: &mut Completions) {
        match &mut self.state {
            State::Draining if !self.journal.has_posted() => self.ask_to_move(io, false),
            State::ReadingBack(words, offset) => {
                words.insert(*offset, io.word());
                let words = std::mem::take(words);
                self.read_back(io, words, out);
            }
            _ => {}
        }
    }

    /// Takes a failed completion.
    #[cold]
    pub fn failed(
        &mut self,
        io: &mut impl LaneIo,
        (epoch, sequence): (u32, u32),
        (status, vendor_error): (Status, u32),
        out: &mut Completions,
    ) {
        if epoch != self.epoch {
            return;
        }
        let is_path_failure =
            matches!(status, Status::Verbs(FLUSHED | DEVICE_FAILED)) || timed_out(&status);
        let sequence = (!matches!(self.state, State::ReadingBack(..))).then_some(sequence);
        let cause = LossCause { vendor_error, ..self.cause_of(io, status, sequence) };
        if is_path_failure { self.lose(io, cause, out) } else { self.fail(io, cause, out) }
    }

    /// A request could not be posted, and would not be on another connection.
    #[cold]
    pub fn refuse(
        &mut self,
        io: &mut impl LaneIo,
        sequence: u32,
        status: Status,
        out: &mut Completions,
    ) {
        self.fail(io, self.cause_of(io, status, Some(sequence)), out);
    }

    /// The connection took no more requests, as that of a device which has failed does not.
    #[cold]
    pub fn post_failed(
        &mut self,
        io: &mut impl LaneIo,
        sequence: u32,
        status: Status,
        out: &mut Completions,
    ) {
        self.lose(io, self.cause_of(io, status, Some(sequence)), out);
    }

    #[cold]
    pub fn notice<W: LaneIo>(
        &mut self,
        io: &mut W,
        notice: Notice<W::Connection>,
        out: &mut Completions,
    ) {
        match (notice, &self.state) {
            (Notice::Broken { epoch, status }, _) if epoch == self.epoch => {
                self.lose(io, self.cause_of(io, status, None), out);
            }
            (Notice::Fatal { epoch, status }, _) if epoch == self.epoch => {
                self.fail(io, self.cause_of(io, status, None), out);
            }
            (Notice::HomeIsBack { epoch }, State::Running) if epoch == self.epoch => {
                self.state = State::Draining;
                self.advance(io, out);
            }
            (Notice::Connected { epoch, connection }, State::Moving) => {
                io.adopt(connection);
                self.epoch = epoch;
                self.read_back(io, SignalWords::new(), out);
            }
            (Notice::NoPath, State::Moving) if self.journal.is_empty() => {
                self.state = State::Dormant;
            }
            (Notice::NoPath, State::Moving) => {
                let status = Status::Local("no NIC reaches the peer any more".into());
                let cause = self.cause.take().map(|cause| *cause);
                self.fail(io, cause.unwrap_or_else(|| self.cause_of(io, status, None)), out);
            }
            _ => {}
        }
    }

    /// The lane's user has given it up, and wants no more completions.
    pub fn abandon(&mut self, io: &mut impl LaneIo) {
        io.stop();
        self.state = State::Failed;
        self.journal.clear();
    }

    fn cause_of(&self, io: &impl LaneIo, status: Status, sequence: Option<u32>) -> LossCause {
        let work = sequence.and_then(|_| self.journal.request_to_blame(sequence)?.1);
        LossCause { status, vendor_error: 0, route: io.route(), work, sequence }
    }

    fn lose(&mut self, io: &mut impl LaneIo, cause: LossCause, out: &mut Completions) {
        if matches!(self.state, State::Moving | State::Dormant | State::Failed) {
            // A flush only follows from something else, which may be heard of later.
            let flushed = self.cause.as_mut().filter(|old| old.status == Status::Verbs(FLUSHED));
            if let Some(old) = flushed.filter(|_| cause.status != Status::Verbs(FLUSHED)) {
                **old = cause;
            }
            return;
        }
        let avoid_path = timed_out(&cause.status);
        // An idle lane completes nothing however well it does.
        if self.journal.is_empty() || self.losses == 0 {
            (self.losses, self.cause) = (0, Some(Box::new(cause)));
        }
        (self.losses, self.follows_loss) = (self.losses + 1, true);
        if self.can_move && self.losses < MAX_LOSSES {
            self.ask_to_move(io, avoid_path);
        } else if let Some(first) = self.cause.take() {
            self.fail(io, *first, out);
        }
    }

    fn ask_to_move(&mut self, io: &mut impl LaneIo, avoid_path: bool) {
        io.stop();
        self.state = State::Moving;
        io.ask_to_move(avoid_path);
    }

    /// Reads the next word that is needed, or else replays.
    fn read_back(&mut self, io: &mut impl LaneIo, words: SignalWords, out: &mut Completions) {
        if let Some(offset) = self.journal.unknown_word(&words) {
            self.state = State::ReadingBack(words, offset);
            if let Err(status) = io.read_word(Place { slot: SIGNAL_SLOT, offset }) {
                self.lose(io, self.cause_of(io, status, None), out);
            }
            return;
        }
        if let Err(unknown) = self.journal.resolve(words) {
            let lost = self.cause.take().map(|cause| *cause);
            let mut cause = lost.unwrap_or_else(|| self.cause_of(io, Status::Stalled, None));
            cause.status = Status::Local(format!(
                "{}; it cannot carry on over another NIC, because {unknown}",
                cause.status
            ));
            return self.fail(io, cause, out);
        }
        self.state = State::Running;
        io.moved(self.cause.as_deref().filter(|_| self.follows_loss));
        self.follows_loss = false;
        self.journal.retire_applied(out);
        if self.journal.is_empty() {
            (self.losses, self.cause) = (0, None);
        }
        let post = |(sequence, work)| io.post(sequence, work).map_err(|why| (sequence, why));
        let posted = self.journal.replay().try_for_each(post);
        if let Err((sequence, status)) = posted {
            self.post_failed(io, sequence, status, out);
        }
    }

    fn fail(&mut self, io: &mut impl LaneIo, cause: LossCause, out: &mut Completions) {
        if !self.has_failed() {
            io.stop();
            (self.state, self.cause) = (State::Failed, Some(Box::new(cause)));
            self.report_failure(out);
        }
    }

    /// A lane that failed while idle has no request to blame until the next one comes.
    fn report_failure(&mut self, out: &mut Completions) {
        if let Some(cause) = &self.cause
            && let Some((id, _)) = self.journal.request_to_blame(cause.sequence)
        {
            out.push(Completion::failure(id, cause.status.clone(), cause.vendor_error));
        }
        self.journal.clear();
    }
}

/// Where a lane puts the completions for its user.
type Completions = Vec<Completion>;

fn timed_out(status: &Status) -> bool {
    matches!(status, Status::Verbs(RETRIES_EXCEEDED | RESPONSE_TIMED_OUT))
}
