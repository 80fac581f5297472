//! Exchanges through rank 0, until the transport is connected.

use super::admission::{Reply, admit, refuse};
use super::join::{join, said_by_root};
use super::message_list::MessageList;
use super::message_socket::{Deadline, MessageSocket, await_input};
use super::sockets::check_reachable;
use crate::monitor::Monitor;
use gin_base::config::Config;
use gin_base::error::{Error, ErrorKind, Result, fail};
use gin_base::interface::{self, IpVersions, Reachability};
use gin_base::job::Job;
use gin_base::outcome::{self, pack, unpack};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

const MAX_FRAME: usize = 1 << 30;
/// Rank 0 knows who is missing, so the others wait a little longer to hear that from it.
const GRACE: Duration = Duration::from_millis(300);
/// How often rank 0 looks for a rank that has gone, while it waits for another.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// One rank's end of the meeting at rank 0.
pub struct Rendezvous {
    job: Job,
    /// Rank 0's connections to ranks 1 and up, or another rank's one connection to rank 0.
    wires: Vec<MessageSocket>,
    timeout: Duration,
    monitor: Monitor,
}

impl Rendezvous {
    pub fn meet(job: &Job, timeout: Duration, monitor: &Monitor) -> Result<Self> {
        let deadline = Deadline::new(timeout, monitor);
        let wires = match job.rank {
            0 if job.world == 1 => Vec::new(),
            0 => check_reachable(&job.root).and_then(|()| admit(job, &deadline))?,
            _ => vec![check_reachable(&job.root).and_then(|()| join(job, &deadline))?],
        };
        Ok(Self { job: job.clone(), wires, timeout, monitor: monitor.clone() })
    }

    /// Sends each rank what `message` makes for it from this rank's `step`, or else the step's
    /// error. Returns the step's value and every rank's message for this one.
    pub fn exchange<S, T: Serialize + DeserializeOwned>(
        &mut self,
        step: Result<S>,
        message: impl Fn(&S, usize) -> T,
    ) -> Result<(S, Vec<T>)> {
        outcome::exchange(step, self.job.world, message, |outgoing| {
            if self.job.rank == 0 { self.relay(outgoing) } else { self.ask_root(outgoing) }
        })
    }

    /// Collective: the address on which this rank listens for other hosts. The inner error is this
    /// rank's alone, which the others have yet to be told.
    pub fn choose_address(&mut self, config: &Config) -> Result<Result<IpAddr>> {
        let mut proven =
            Vec::from_iter(self.wires.iter().filter_map(MessageSocket::outward_address));
        proven.sort();
        proven.dedup();
        let own = (IpVersions::of_this_host(config, &proven), proven.clone());
        let ((), ranks) = self.exchange(Ok(()), |(), _| own.clone())?;
        if proven.is_empty() {
            // This rank is on rank 0's host.
            proven.clone_from(&ranks[0].1);
        }
        let families = IpVersions::common_to(ranks.iter().map(|rank| rank.0));
        Ok(interface::address(config, &Reachability { families, proven }))
    }

    /// Between two exchanges, fails once another rank has given up or died.
    pub fn check_on_others(&mut self) -> Result<()> {
        let Some(index) = self.wires.iter().position(MessageSocket::has_hung_up) else {
            return Ok(());
        };
        let wire = &mut self.wires[index];
        if self.job.rank != 0 {
            return match wire.try_receive::<Reply>(MAX_FRAME) {
                Ok(Some(Err(why))) => Err(said_by_root(&self.job, why)),
                _ => fail!(Setup, "rank 0 at {} has gone", self.job.root),
            };
        }
        let last_words = wire.try_receive::<MessageList>(MAX_FRAME).ok().flatten();
        let gone = || Error::new(ErrorKind::Setup, format_args!("rank {} has gone", index + 1));
        Err(last_words.and_then(|row| self.reason_in(&row, index + 1)).unwrap_or_else(gone))
    }

    /// Between two exchanges, tells the others why this rank will not come to the next. The caller
    /// then drops the rendezvous. Returns the error.
    pub fn give_up(&mut self, error: Error) -> Error {
        let deadline = Deadline::new(GRACE, &self.monitor);
        for wire in &mut self.wires {
            if self.job.rank == 0 {
                refuse(wire, &error, &deadline);
            } else if let Ok(reason) = pack::<()>(Err(&error)) {
                let _ = wire.send(&MessageList(vec![reason]), &deadline); // Rank 0 may have gone too.
            }
        }
        error
    }

    /// The error in `row`, if `rank` sent it from `give_up`.
    fn reason_in(&self, MessageList(row): &MessageList, rank: usize) -> Option<Error> {
        let [reason] = &row[..] else { return None };
        unpack::<()>(rank, self.job.world, reason).err()
    }

    /// On rank 0, the messages of `rank` for every rank.
    fn receive_row(&mut self, rank: usize, deadline: &Deadline) -> Result<Vec<Vec<u8>>> {
        let waiting = |error: Error| error.during(format_args!("waiting for rank {rank}"));
        let mut next_check = Instant::now() + CHECK_INTERVAL;
        loop {
            match self.wires[rank - 1].try_receive::<MessageList>(MAX_FRAME) {
                Ok(Some(MessageList(row))) if row.len() == self.job.world => return Ok(row),
                Ok(Some(row)) => match self.reason_in(&row, rank) {
                    Some(reason) => return Err(reason),
                    None => fail!(Setup, "rank {rank} sent a malformed message"),
                },
                Ok(None) => deadline.check().map_err(waiting)?,
                Err(why) => return Err(waiting(Error::new(ErrorKind::Setup, why))),
            }
            // That rank may be waiting for a connection from one that has gone.
            if Instant::now() >= next_check {
                self.check_on_others()?;
                next_check = Instant::now() + CHECK_INTERVAL;
            }
            await_input([self.wires[rank - 1].as_fd()].into_iter());
        }
    }

    fn ask_root(&mut self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let mut deadline = Deadline::new(self.timeout, &self.monitor);
        deadline.end += GRACE;
        let wire = &mut self.wires[0];
        let root = &self.job.root;
        // If rank 0 has hung up, it left its reason to be read.
        let _ = wire.send(&outgoing, &deadline);
        match wire
            .receive::<Reply>(MAX_FRAME, &deadline)
            .map_err(|error| error.during(format_args!("waiting for rank 0 at {root}")))?
        {
            Ok(MessageList(messages)) if messages.len() == self.job.world => Ok(messages),
            Ok(_) => fail!(Setup, "rank 0 at {root} sent a malformed message"),
            Err(why) => Err(said_by_root(&self.job, why)),
        }
    }

    fn relay(&mut self, own: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let monitor = self.monitor.clone();
        let deadline = Deadline::new(self.timeout, &monitor);
        let mut rows = vec![own];
        for rank in 1..self.job.world {
            let row = self.receive_row(rank, &deadline);
            rows.push(row.map_err(|error| self.give_up(error))?);
        }
        let mut column =
            |rank: usize| rows.iter_mut().map(|row| std::mem::take(&mut row[rank])).collect();
        for (wire, rank) in self.wires.iter_mut().zip(1..) {
            wire.send(&Reply::Ok(MessageList(column(rank))), &deadline)
                .map_err(|error| error.during(format_args!("answering rank {rank}")))?;
        }
        Ok(column(0))
    }
}

#[cfg(test)]
mod fuzz;
