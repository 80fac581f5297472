//! The sender's side of one lane: it runs, loses its connection, reads back and replays.

use super::journal::{Journal, Words};
use super::message::Notice;
use crate::error::{DEVICE_FAILED, FLUSHED, RESPONSE_TIMED_OUT, RETRIES_EXCEEDED, Route, Status};
use crate::transport::{Completion, Place, RequestId, SIGNAL_SLOT, Work};

/// A lane that has lost this many connections in a row, with nothing completed, has failed.
const MAX_LOSSES: u8 = 5;

/// What a lane needs of its connection and its broker. None of it is on the hot path.
pub trait Wire {
    type Connection;

    /// Starts a request, and asks for its completion.
    fn post(&mut self, sequence: u32, work: Work) -> Result<(), Status>;
    /// Starts a read of one of the peer's words, likewise. Its sequence number means nothing.
    fn read_word(&mut self, from: Place) -> Result<(), Status>;
    /// What that read, which has completed, found.
    fn word(&self) -> u64;
    /// The connection sends nothing more, and touches no more memory here.
    fn stop(&mut self);
    /// Has the broker answer with `Connected` or `NoPath`. With `shun`, this path is the last choice.
    fn ask_to_move(&mut self, shun: bool);
    fn adopt(&mut self, connection: Self::Connection);
    /// The lane runs again, after `cause` or because it was called home.
    fn moved(&mut self, cause: Option<&Cause>);
    fn route(&self) -> Route;
}

/// How a connection was lost.
#[derive(Clone, Debug)]
pub struct Cause {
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
    ReadingBack(Words, u64),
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
    cause: Option<Box<Cause>>,
    /// Whether the move under way follows a loss.
    is_rescue: bool,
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
            is_rescue: false,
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
    pub fn hold(&mut self, wire: &mut impl Wire, id: RequestId, work: Work, out: &mut Out) {
        self.journal.hold(id, work);
        match self.state {
            State::Failed => self.report_failure(out),
            State::Dormant => self.ask_to_move(wire, false),
            _ => {}
        }
    }

    /// Notes a request that goes another way while this lane is idle, since it may add to a word.
    #[inline]
    pub fn note_elsewhere(&mut self, work: Work) {
        if let Work::Add { to: Place { slot: SIGNAL_SLOT, offset }, amount, .. } = work {
            self.journal.count(offset, amount);
        }
    }

    /// Takes a successful completion. Returns whether `advance` must follow.
    #[inline]
    #[must_use]
    pub fn succeeded(&mut self, epoch: u32, sequence: u32, out: &mut Out) -> bool {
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
    pub fn advance(&mut self, wire: &mut impl Wire, out: &mut Out) {
        match &mut self.state {
            State::Draining if !self.journal.has_posted() => self.ask_to_move(wire, false),
            State::ReadingBack(words, offset) => {
                words.insert(*offset, wire.word());
                let words = std::mem::take(words);
                self.read_back(wire, words, out);
            }
            _ => {}
        }
    }

    /// Takes a failed completion.
    #[cold]
    pub fn failed(
        &mut self,
        wire: &mut impl Wire,
        (epoch, sequence): (u32, u32),
        (status, vendor_error): (Status, u32),
        out: &mut Out,
    ) {
        if epoch != self.epoch {
            return;
        }
        let is_the_paths =
            matches!(status, Status::Verbs(FLUSHED | DEVICE_FAILED)) || timed_out(&status);
        let sequence = (!matches!(self.state, State::ReadingBack(..))).then_some(sequence);
        let cause = Cause { vendor_error, ..self.cause_of(wire, status, sequence) };
        if is_the_paths { self.lose(wire, cause, out) } else { self.fail(wire, cause, out) }
    }

    /// A request could not be posted, and would not be on another connection.
    #[cold]
    pub fn refuse(&mut self, wire: &mut impl Wire, sequence: u32, status: Status, out: &mut Out) {
        self.fail(wire, self.cause_of(wire, status, Some(sequence)), out);
    }

    /// The connection took no more requests, as that of a device which has failed does not.
    #[cold]
    pub fn jam(&mut self, wire: &mut impl Wire, sequence: u32, status: Status, out: &mut Out) {
        self.lose(wire, self.cause_of(wire, status, Some(sequence)), out);
    }

    #[cold]
    pub fn notice<W: Wire>(&mut self, wire: &mut W, notice: Notice<W::Connection>, out: &mut Out) {
        match (notice, &self.state) {
            (Notice::Broken { epoch, status }, _) if epoch == self.epoch => {
                self.lose(wire, self.cause_of(wire, status, None), out);
            }
            (Notice::Fatal { epoch, status }, _) if epoch == self.epoch => {
                self.fail(wire, self.cause_of(wire, status, None), out);
            }
            (Notice::HomeIsBack { epoch }, State::Running) if epoch == self.epoch => {
                self.state = State::Draining;
                self.advance(wire, out);
            }
            (Notice::Connected { epoch, connection }, State::Moving) => {
                wire.adopt(connection);
                self.epoch = epoch;
                self.read_back(wire, Words::new(), out);
            }
            (Notice::NoPath, State::Moving) if self.journal.is_empty() => {
                self.state = State::Dormant;
            }
            (Notice::NoPath, State::Moving) => {
                let status = Status::Local("no NIC reaches the peer any more".into());
                let cause = self.cause.take().map(|cause| *cause);
                self.fail(wire, cause.unwrap_or_else(|| self.cause_of(wire, status, None)), out);
            }
            _ => {}
        }
    }

    /// The lane's user has given it up, and wants no more completions.
    pub fn abandon(&mut self, wire: &mut impl Wire) {
        wire.stop();
        self.state = State::Failed;
        self.journal.clear();
    }

    fn cause_of(&self, wire: &impl Wire, status: Status, sequence: Option<u32>) -> Cause {
        let work = sequence.and_then(|_| self.journal.culprit(sequence)?.1);
        Cause { status, vendor_error: 0, route: wire.route(), work, sequence }
    }

    fn lose(&mut self, wire: &mut impl Wire, cause: Cause, out: &mut Out) {
        if matches!(self.state, State::Moving | State::Dormant | State::Failed) {
            // A flush only follows from something else, which may be heard of later.
            let flushed = self.cause.as_mut().filter(|old| old.status == Status::Verbs(FLUSHED));
            if let Some(old) = flushed.filter(|_| cause.status != Status::Verbs(FLUSHED)) {
                **old = cause;
            }
            return;
        }
        let shun = timed_out(&cause.status);
        // An idle lane completes nothing however well it does.
        if self.journal.is_empty() || self.losses == 0 {
            (self.losses, self.cause) = (0, Some(Box::new(cause)));
        }
        (self.losses, self.is_rescue) = (self.losses + 1, true);
        if self.can_move && self.losses < MAX_LOSSES {
            self.ask_to_move(wire, shun);
        } else if let Some(first) = self.cause.take() {
            self.fail(wire, *first, out);
        }
    }

    fn ask_to_move(&mut self, wire: &mut impl Wire, shun: bool) {
        wire.stop();
        self.state = State::Moving;
        wire.ask_to_move(shun);
    }

    /// Reads the next word that is needed, or else replays.
    fn read_back(&mut self, wire: &mut impl Wire, words: Words, out: &mut Out) {
        if let Some(offset) = self.journal.unknown_word(&words) {
            self.state = State::ReadingBack(words, offset);
            if let Err(status) = wire.read_word(Place { slot: SIGNAL_SLOT, offset }) {
                self.lose(wire, self.cause_of(wire, status, None), out);
            }
            return;
        }
        if let Err(doubt) = self.journal.resolve(words) {
            let lost = self.cause.take().map(|cause| *cause);
            let mut cause = lost.unwrap_or_else(|| self.cause_of(wire, Status::Stalled, None));
            cause.status = Status::Local(format!(
                "{}; it cannot carry on over another NIC, because {doubt}",
                cause.status
            ));
            return self.fail(wire, cause, out);
        }
        self.state = State::Running;
        wire.moved(self.cause.as_deref().filter(|_| self.is_rescue));
        self.is_rescue = false;
        self.journal.retire_applied(out);
        if self.journal.is_empty() {
            (self.losses, self.cause) = (0, None);
        }
        let post = |(sequence, work)| wire.post(sequence, work).map_err(|why| (sequence, why));
        let posted = self.journal.replay().try_for_each(post);
        if let Err((sequence, status)) = posted {
            self.jam(wire, sequence, status, out);
        }
    }

    fn fail(&mut self, wire: &mut impl Wire, cause: Cause, out: &mut Out) {
        if !self.has_failed() {
            wire.stop();
            (self.state, self.cause) = (State::Failed, Some(Box::new(cause)));
            self.report_failure(out);
        }
    }

    /// A lane that failed while idle has no request to blame until the next one comes.
    fn report_failure(&mut self, out: &mut Out) {
        if let Some(cause) = &self.cause
            && let Some((id, _)) = self.journal.culprit(cause.sequence)
        {
            out.push(Completion::failure(id, cause.status.clone(), cause.vendor_error));
        }
        self.journal.clear();
    }
}

/// Where a lane puts the completions for its user.
type Out = Vec<Completion>;

fn timed_out(status: &Status) -> bool {
    matches!(status, Status::Verbs(RETRIES_EXCEEDED | RESPONSE_TIMED_OUT))
}
