//! Puts, gets and signals, from their calls to the waits that see them.

use super::access::{Access, AccessKind};
use super::clock::{Actor, Epoch, ThreadClock};
use super::counts::MAX_UNSEEN;
use super::proofs::{ContextKey, Operation, PollableWrite, SignalUpdate};
use super::{Object, Race, RaceChecker, RaceResult, is_over};
use gin_device::abi::opcode;
use gin_device::observe::{Addition, Count, Line, Transfer};
use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;

/// One rank's copy of a signal.
pub struct SignalState {
    sum: usize,
    /// By sending process.
    tallies: HashMap<usize, usize>,
    reset: Option<Access>,
    /// The latest since the reset, by lane and thread.
    updates: BTreeMap<(usize, Actor), Access>,
}

/// Where an addition goes.
#[derive(Clone, Copy)]
pub enum Target {
    Signal { member: usize, index: usize },
    Word(u64),
}

/// An operation, with the peer's memory found.
pub struct Issue {
    pub context: ContextKey,
    /// A process.
    pub peer: usize,
    /// With the address of its remote end.
    pub transfer: Option<(Transfer, u64)>,
    pub addition: Option<(Addition, Target)>,
    pub at: Line,
}

impl RaceChecker {
    /// Returns the update, whose arrival the caller must report.
    pub fn issue(
        &mut self,
        view: &mut ThreadClock,
        issue: &Issue,
    ) -> RaceResult<Option<Rc<SignalUpdate>>> {
        let stamp = view.act(self.tick());
        let lane = self.promises.lane(issue.context, issue.peer);
        let addition = issue.addition.filter(|(addition, _)| addition.amount != 0);
        let update = addition.map(|(Addition { amount, is_weak, .. }, target)| {
            Rc::new(SignalUpdate {
                issued: stamp.time,
                amount,
                earlier: (!is_weak).then(|| view.of_own_rank()),
                sender: Cell::new(Some(view.clone())),
                tallies: self.tallies_of(target, stamp.agent.process()),
                numbers: Cell::default(),
            })
        });
        for update in update.iter() {
            self.promises.send(lane, update);
        }
        let bare = || Operation {
            issued: stamp,
            opcode: opcode::SIGNAL,
            peer: issue.peer,
            starts: [0; 2],
            len: 8,
            lane,
            counted: None,
            update: update.clone(),
            words: None,
            proofs: Default::default(),
        };
        if let Some((transfer, there)) = issue.transfer {
            self.transfer(view, issue, bare(), transfer, there)?;
        }
        let signal = |operation| Access {
            deed: AccessKind::Signal,
            stamp,
            at: issue.at,
            operation: Some(Rc::new(operation)),
        };
        match addition.map(|(_, target)| target) {
            Some(Target::Word(word)) => self.record(
                view,
                word..word + 8,
                &signal(Operation { starts: [0, word], ..bare() }),
            )?,
            Some(Target::Signal { member, index }) => {
                let state = self.signal(member, index);
                let access = signal(bare());
                if let Some(reset) = state.reset.clone().filter(|reset| !view.knows(reset.stamp)) {
                    return Err(reset_race(issue.peer, index, [reset, access]));
                }
                state.updates.insert((lane, stamp.agent), access);
            }
            None => {}
        }
        Ok(update)
    }

    fn transfer(
        &mut self,
        view: &ThreadClock,
        issue: &Issue,
        bare: Operation,
        transfer: Transfer,
        there: u64,
    ) -> RaceResult {
        let Transfer { opcode, local_address, len, value, counter, .. } = transfer;
        let here = local_address.unwrap_or(0);
        let is_value =
            opcode == opcode::PUT_VALUE && len.is_power_of_two() && there.is_multiple_of(len);
        let words = (is_value || opcode == opcode::PACKETS).then(|| PollableWrite {
            sender: view.clone(),
            value: is_value.then_some(value),
            superseded: if is_value { self.supersede(there, len) } else { VecDeque::new() }.into(),
            sightings: Default::default(),
        });
        let counted = counter.map(|index| {
            let tally = self.counter(issue.context.0, index);
            (tally, self.promises.tallies[tally].add(1, view.clone()))
        });
        let starts = if opcode == opcode::GET { [there, here] } else { [here, there] };
        let operation = Rc::new(Operation { opcode, starts, len, counted, words, ..bare });
        for (start, deed) in starts.into_iter().zip([AccessKind::Source, AccessKind::Destination]) {
            let access = Access {
                deed,
                stamp: operation.issued,
                at: issue.at,
                operation: Some(operation.clone()),
            };
            self.record(view, start..start + len, &access)?;
        }
        Ok(())
    }

    /// The latest values that have been put to exactly these bytes.
    fn supersede(&mut self, address: u64, len: u64) -> VecDeque<Rc<Operation>> {
        let write =
            self.shadow.region(address).and_then(|region| region.runs.latest_write(address));
        let last = write
            .and_then(|write| write.operation.as_ref())
            .filter(|last| (last.starts[1], last.len) == (address, len));
        let Some((last, words)) = last.and_then(|last| Some((last, last.words.as_ref()?))) else {
            return VecDeque::new();
        };
        let mut values = words.superseded.take();
        values.drain(..values.len().saturating_sub(MAX_UNSEEN));
        values.push_back(last.clone());
        values
    }

    fn signal(&mut self, member: usize, index: usize) -> &mut SignalState {
        self.signals.entry((member, index)).or_insert_with(|| SignalState {
            sum: self.promises.new_tally(),
            tallies: HashMap::new(),
            reset: None,
            updates: BTreeMap::new(),
        })
    }

    fn counter(&mut self, member: usize, index: usize) -> usize {
        *self.counters.entry((member, index)).or_insert_with(|| self.promises.new_tally())
    }

    fn tallies_of(&mut self, target: Target, sender: usize) -> (usize, Option<usize>) {
        match target {
            Target::Word(word) => {
                (*self.words.entry(word).or_insert_with(|| self.promises.new_tally()), None)
            }
            Target::Signal { member, index } => {
                let known = self.signal(member, index).tallies.get(&sender).copied();
                let own = known.unwrap_or_else(|| self.promises.new_tally());
                let state = self.signal(member, index);
                state.tallies.insert(sender, own);
                (own, Some(state.sum))
            }
        }
    }

    /// `word` is what the word that it added to holds now.
    pub fn arrive(&mut self, update: &SignalUpdate, word: u64) {
        self.promises.arrive(update, word);
    }

    fn see(&mut self, view: &mut ThreadClock, tally: usize, target: Option<u64>) {
        let time = self.tick();
        let tally = &mut self.promises.tallies[tally];
        tally.see(tally.needed_for(target), view, time);
    }

    /// The sender is a process.
    pub fn see_signal(
        &mut self,
        view: &mut ThreadClock,
        signal: (usize, usize),
        sender: Option<usize>,
        target: Option<u64>,
    ) {
        let tally = |state: &SignalState| {
            sender.map_or(Some(state.sum), |sender| state.tallies.get(&sender).copied())
        };
        self.signals.get(&signal).and_then(tally).inspect(|&tally| self.see(view, tally, target));
    }

    pub fn see_word(&mut self, view: &mut ThreadClock, word: u64, target: Option<u64>) {
        self.words.get(&word).copied().inspect(|&tally| self.see(view, tally, target));
    }

    pub fn see_counter(
        &mut self,
        view: &mut ThreadClock,
        member: usize,
        index: usize,
        target: u64,
    ) {
        let time = self.tick();
        let tally = self.counter(member, index);
        let tally = &mut self.promises.tallies[tally];
        tally.see(tally.all_or_none_for(target), view, time);
    }

    /// Two waits that read an account at once would both end at the same update.
    pub fn take(
        &mut self,
        view: &mut ThreadClock,
        member: usize,
        count: Count,
        at: Line,
    ) -> RaceResult {
        let take =
            Access { deed: AccessKind::Take, stamp: view.act(self.tick()), at, operation: None };
        match self.takes.insert((member, count), take.clone()) {
            Some(last) if !is_over(&self.promises, &self.failed, &last, 0..8, view) => {
                Err(Box::new(Race { object: Object::Account(count), accesses: [last, take] }))
            }
            _ => Ok(()),
        }
    }

    /// The processes whose updates of a signal have arrived, though no wait has needed them.
    pub fn unheard_senders(&self, member: usize, index: usize) -> Vec<usize> {
        let has_unseen = |tally: usize| self.promises.tallies[tally].has_unseen();
        let state = self.signals.get(&(member, index)).filter(|state| has_unseen(state.sum));
        let tallies = state.into_iter().flat_map(|state| &state.tallies);
        let mut senders = Vec::from_iter(tallies.filter(|it| has_unseen(*it.1)).map(|it| *it.0));
        senders.sort_unstable();
        senders
    }

    pub fn reset(
        &mut self,
        view: &mut ThreadClock,
        member: usize,
        index: usize,
        at: Line,
    ) -> RaceResult {
        let stamp: Epoch = view.act(self.tick());
        let state = self.signal(member, index);
        let reset = Access { deed: AccessKind::Reset, stamp, at, operation: None };
        state.reset = Some(reset.clone());
        let mut updates = std::mem::take(&mut state.updates).into_values();
        match updates.find(|update| !is_over(&self.promises, &self.failed, update, 0..8, view)) {
            Some(update) => Err(reset_race(stamp.agent.process(), index, [update, reset])),
            None => Ok(()),
        }
    }
}

fn reset_race(process: usize, index: usize, accesses: [Access; 2]) -> Box<Race> {
    Box::new(Race { object: Object::Signal { process, index }, accesses })
}
