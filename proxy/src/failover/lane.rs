//! The sender's state machine for one lane: it runs, loses its connection, reads the peer's signal
//! words back, and replays its journal.

use super::journal::{Journal, SignalWords};
use super::message::Notice;
use crate::error::{
    DEVICE_FAILED, ErrorStatus, FLUSHED, RESPONSE_TIMED_OUT, RETRIES_EXCEEDED, Route, Status,
};
use crate::transport::{Completion, Place, RequestId, SIGNAL_SLOT, Work};

/// A lane that has lost this many connections in a row, with nothing completed, has failed.
const MAX_LOSSES: u8 = 5;

/// What a lane needs of its connection and of its rank's failover protocol. None of it is on the
/// hot path.
pub trait LaneIo {
    type Connection;

    /// Posts a request, and asks for its completion.
    fn post(&mut self, sequence: u32, work: Work) -> Result<(), Status>;
    /// Posts a read of one of the peer's words, and asks for its completion. The sequence number of
    /// that completion has no meaning.
    fn read_word(&mut self, from: Place) -> Result<(), Status>;
    /// Returns the value that the completed `read_word` found.
    fn word(&self) -> u64;
    /// Stops the connection, so that it sends nothing more and touches no more local memory.
    fn stop(&mut self);
    /// Asks the protocol for a new connection. It answers with `Notice::Connected` or
    /// `Notice::NoPath`. With `avoid_path`, the current path is the last choice.
    fn ask_to_move(&mut self, avoid_path: bool);
    /// Replaces the lane's connection.
    fn adopt(&mut self, connection: Self::Connection);
    /// Reports that the lane runs again: after the loss `cause`, or else after an attempt to return
    /// to its home path.
    fn moved(&mut self, cause: Option<&LossCause>);
    fn route(&self) -> Route;
}

/// How a connection was lost.
#[derive(Clone, Debug)]
pub struct LossCause {
    pub status: Status,
    pub vendor_error: u32,
    pub route: Route,
    /// The request that failed. `None` if the loss was reported in another way, such as by an
    /// event.
    pub work: Option<Work>,
    sequence: Option<u32>,
}

/// Where a lane is in the course of a failover.
enum State {
    Running,
    /// Waits for its posted requests before it returns to its home path, so that no outcome is
    /// unknown.
    Draining,
    /// Waits for the protocol to find a new connection.
    Moving,
    /// Has a new connection, and reads the peer's signal words. It holds the words that are known,
    /// and the offset of the one that is being read.
    ReadingBack(SignalWords, u64),
    /// Found no path while it had nothing to send. The next request tries again.
    Dormant,
    Failed,
}

/// The failover state of one lane. It runs on the thread of the lane's transport.
pub struct Lane {
    state: State,
    journal: Journal,
    epoch: u32,
    can_move: bool,
    /// How many connections have been lost since a request last completed.
    losses: u8,
    /// The first of those losses, which is the one to report.
    cause: Option<Box<LossCause>>,
    /// Whether the current move follows a loss, and is not a return to the home path.
    follows_loss: bool,
}

impl Lane {
    /// No other lane may add to this lane's signal words, and they must start at zero.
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

    /// The epoch of the current connection. It is 0 until the lane first moves.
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

    /// The route on which the lane failed, if it has.
    pub fn failed_route(&self) -> Option<&Route> {
        let cause = self.cause.as_ref().filter(|_| self.has_failed());
        cause.map(|cause| &cause.route)
    }

    /// If the lane is running, records a request and returns the sequence number that the caller
    /// must post it with. Otherwise the caller passes the request to `hold`.
    #[inline(always)]
    pub fn admit(&mut self, id: RequestId, work: Work) -> Option<u32> {
        matches!(self.state, State::Running).then(|| self.journal.post(id, work))
    }

    /// Keeps a request for the next connection, or fails it if the lane has failed.
    #[cold]
    pub fn hold(&mut self, io: &mut impl LaneIo, id: RequestId, work: Work, out: &mut Completions) {
        self.journal.hold(id, work);
        match self.state {
            State::Failed => self.report_failure(out),
            State::Dormant => self.ask_to_move(io, false),
            _ => {}
        }
    }

    /// Notes a request that the staging agent carries while this lane is idle, since it may add to
    /// one of the lane's signal words.
    #[inline]
    pub fn note_staged(&mut self, work: Work) {
        if let Work::Add { to: Place { slot: SIGNAL_SLOT, offset }, amount, .. } = work {
            self.journal.count(offset, amount);
        }
    }

    /// Handles a successful completion. Returns whether the caller must then call `advance`.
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
                    self.losses = 0;
                    self.cause = None;
                }
                matches!(self.state, State::Draining)
            }
            _ => {
                self.journal.retire(sequence, out);
                false
            }
        }
    }

    /// Continues a drain or a read-back after a successful completion.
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

    /// Handles a failed completion. The lane moves if the path was at fault, and fails otherwise.
    #[cold]
    pub fn failed(
        &mut self,
        io: &mut impl LaneIo,
        epoch: u32,
        sequence: u32,
        ErrorStatus { status, vendor_error }: ErrorStatus,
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

    /// Fails the lane because a request is invalid, which another connection would not change.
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

    /// Handles a connection that refused a request, as that of a failed device does.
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

    /// Handles a notice from the protocol.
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

    /// Stops the lane for good. Its user wants no more completions.
    pub fn abandon(&mut self, io: &mut impl LaneIo) {
        io.stop();
        self.state = State::Failed;
        self.journal.clear();
    }

    fn cause_of(&self, io: &impl LaneIo, status: Status, sequence: Option<u32>) -> LossCause {
        let work = sequence.and_then(|_| self.journal.request_to_blame(sequence)?.1);
        LossCause { status, vendor_error: 0, route: io.route(), work, sequence }
    }

    /// Handles the loss of the connection: asks for another, or fails if the lane cannot move.
    fn lose(&mut self, io: &mut impl LaneIo, cause: LossCause, out: &mut Completions) {
        if matches!(self.state, State::Moving | State::Dormant | State::Failed) {
            // A flush error is only a consequence. If its real cause arrives later, report that
            // instead.
            let flushed = self.cause.as_mut().filter(|old| old.status == Status::Verbs(FLUSHED));
            if let Some(old) = flushed.filter(|_| cause.status != Status::Verbs(FLUSHED)) {
                **old = cause;
            }
            return;
        }
        let avoid_path = timed_out(&cause.status);
        // An idle lane completes nothing even on a good path, so its losses do not add up.
        if self.journal.is_empty() || self.losses == 0 {
            self.losses = 0;
            self.cause = Some(Box::new(cause));
        }
        self.losses += 1;
        self.follows_loss = true;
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

    /// Reads the next signal word that the journal needs. Once it has all of them, replays the
    /// requests that did not take effect.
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
            self.losses = 0;
            self.cause = None;
        }
        let mut refused = None;
        for (sequence, work) in self.journal.replay() {
            if let Err(status) = io.post(sequence, work) {
                refused = Some((sequence, status));
                break;
            }
        }
        if let Some((sequence, status)) = refused {
            self.post_failed(io, sequence, status, out);
        }
    }

    fn fail(&mut self, io: &mut impl LaneIo, cause: LossCause, out: &mut Completions) {
        if !self.has_failed() {
            io.stop();
            self.state = State::Failed;
            self.cause = Some(Box::new(cause));
            self.report_failure(out);
        }
    }

    /// Reports the lane's failure as that of one request. A lane that failed while idle has none to
    /// blame until the next one is pushed.
    fn report_failure(&mut self, out: &mut Completions) {
        if let Some(cause) = &self.cause
            && let Some((id, _)) = self.journal.request_to_blame(cause.sequence)
        {
            out.push(Completion::failure(id, cause.status.clone(), cause.vendor_error));
        }
        self.journal.clear();
    }
}

/// The list to which a lane appends the completions for its user.
type Completions = Vec<Completion>;

fn timed_out(status: &Status) -> bool {
    matches!(status, Status::Verbs(RETRIES_EXCEEDED | RESPONSE_TIMED_OUT))
}
