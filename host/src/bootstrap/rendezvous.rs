//! Exchanges among all ranks through rank 0.
//!
//! An exchange is an all-to-all. Each rank sends rank 0 a *row*, with one message for every rank.
//! Rank 0 transposes the rows, and sends each rank its column.

use super::admission::admit;
use super::deadline::Deadline;
use super::join::join;
use super::message_list::MessageList;
use super::message_socket::{MessageSocket, poll_readable};
use super::reply::{Reply, error_from_root, send_error};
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

/// The longest row or column, in bytes.
const MAX_FRAME: usize = 1 << 30;
/// Rank 0 knows who is missing, so the others wait a little longer to hear that from it.
const GRACE: Duration = Duration::from_millis(300);
/// How often rank 0 looks for a rank that has gone, while it waits for another.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// One rank's connections in the bootstrap network.
pub struct Rendezvous {
    job: Job,
    /// Rank 0's connections to ranks 1 and up, or another rank's one connection to rank 0.
    sockets: Vec<MessageSocket>,
    timeout: Duration,
    monitor: Monitor,
}

impl Rendezvous {
    /// Collective: connects every rank to rank 0. `timeout` applies to this and to each exchange.
    pub fn meet(job: &Job, timeout: Duration, monitor: &Monitor) -> Result<Self> {
        let deadline = Deadline::new(timeout, monitor);
        let mut sockets = Vec::new();
        if job.world > 1 {
            check_reachable(&job.root)?;
            sockets =
                if job.rank == 0 { admit(job, &deadline)? } else { vec![join(job, &deadline)?] };
        }
        Ok(Self { job: job.clone(), sockets, timeout, monitor: monitor.clone() })
    }

    /// Collective: sends each rank what `message` makes for it from this rank's `step`, or else the
    /// step's error. Returns the step's value and every rank's message for this one. See
    /// [`outcome::exchange`].
    pub fn exchange<S, T: Serialize + DeserializeOwned>(
        &mut self,
        step: Result<S>,
        message: impl Fn(&S, usize) -> T,
    ) -> Result<(S, Vec<T>)> {
        outcome::exchange(step, self.job.world, message, |outgoing| {
            if self.job.rank == 0 { self.relay(outgoing) } else { self.ask_root(outgoing) }
        })
    }

    /// Collective: the address on which this rank listens for other hosts.
    ///
    /// All ranks have the outer error. The inner one is this rank's alone, and the caller must share
    /// it in the next exchange.
    pub fn choose_address(&mut self, config: &Config) -> Result<Result<IpAddr>> {
        // The addresses on which this rank has bootstrap connections are known to work.
        let mut connected =
            Vec::from_iter(self.sockets.iter().filter_map(MessageSocket::outward_address));
        connected.sort();
        connected.dedup();
        let own = (IpVersions::of_this_host(config, &connected), connected.clone());
        let ((), ranks) = self.exchange(Ok(()), |(), _| own.clone())?;
        if connected.is_empty() {
            // This rank is on rank 0's host, so the addresses that work for rank 0 work for it.
            let (_, of_rank_0) = &ranks[0];
            connected.clone_from(of_rank_0);
        }
        let versions = IpVersions::common_to(ranks.iter().map(|(versions, _)| *versions));
        Ok(interface::address(config, &Reachability { versions, connected }))
    }

    /// Fails if another rank has given up or died. It is for waits between two exchanges.
    pub fn check_on_others(&mut self) -> Result<()> {
        let Some(index) = self.sockets.iter().position(MessageSocket::has_hung_up) else {
            return Ok(());
        };
        let socket = &mut self.sockets[index];
        if self.job.rank != 0 {
            return match socket.try_receive::<Reply>(MAX_FRAME) {
                Ok(Some(Err(why))) => Err(error_from_root(&self.job, why)),
                _ => fail!(Setup, "rank 0 at {} has gone", self.job.root),
            };
        }
        let rank = index + 1;
        if let Ok(Some(row)) = socket.try_receive::<MessageList>(MAX_FRAME)
            && let Some(reason) = self.reason_in(&row, rank)
        {
            return Err(reason);
        }
        fail!(Setup, "rank {rank} has gone")
    }

    /// Between two exchanges, tells the others why this rank will not come to the next. The caller
    /// then drops the rendezvous. Returns the error.
    pub fn give_up(&mut self, error: Error) -> Error {
        let deadline = Deadline::new(GRACE, &self.monitor);
        for socket in &mut self.sockets {
            if self.job.rank == 0 {
                send_error(socket, &error, &deadline);
            } else if let Ok(reason) = pack::<()>(Err(&error)) {
                let _ = socket.send(&MessageList(vec![reason]), &deadline); // Rank 0 may have gone too.
            }
        }
        error
    }

    /// The error in `row`, if `rank` sent that from `give_up`. Such a row has only one message.
    fn reason_in(&self, MessageList(row): &MessageList, rank: usize) -> Option<Error> {
        let [reason] = &row[..] else { return None };
        unpack::<()>(rank, self.job.world, reason).err()
    }

    /// On rank 0: waits for the row of `rank`.
    fn receive_row(&mut self, rank: usize, deadline: &Deadline) -> Result<Vec<Vec<u8>>> {
        let waiting = |error: Error| error.during(format_args!("waiting for rank {rank}"));
        let mut next_check = Instant::now() + CHECK_INTERVAL;
        loop {
            match self.sockets[rank - 1].try_receive::<MessageList>(MAX_FRAME) {
                Ok(Some(MessageList(row))) if row.len() == self.job.world => return Ok(row),
                Ok(Some(row)) => match self.reason_in(&row, rank) {
                    Some(reason) => return Err(reason),
                    None => fail!(Setup, "rank {rank} sent a malformed message"),
                },
                Ok(None) => deadline.check().map_err(waiting)?,
                Err(why) => return Err(waiting(Error::new(ErrorKind::Setup, why))),
            }
            // That rank may itself be waiting for a connection from one that has gone.
            if Instant::now() >= next_check {
                self.check_on_others()?;
                next_check = Instant::now() + CHECK_INTERVAL;
            }
            poll_readable([self.sockets[rank - 1].as_fd()]);
        }
    }

    /// The exchange on a rank other than 0: sends its row, and waits for its column.
    fn ask_root(&mut self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let mut deadline = Deadline::new(self.timeout, &self.monitor);
        deadline.end += GRACE;
        let socket = &mut self.sockets[0];
        let root = &self.job.root;
        // If this fails because rank 0 has hung up, its reason is there to be read.
        let _ = socket.send(&outgoing, &deadline);
        let reply = socket.receive::<Reply>(MAX_FRAME, &deadline);
        match reply.map_err(|error| error.during(format_args!("waiting for rank 0 at {root}")))? {
            Ok(MessageList(messages)) if messages.len() == self.job.world => Ok(messages),
            Ok(_) => fail!(Setup, "rank 0 at {root} sent a malformed message"),
            Err(why) => Err(error_from_root(&self.job, why)),
        }
    }

    /// The exchange on rank 0: gathers all rows, sends out the columns, and returns its own.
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
        for (socket, rank) in self.sockets.iter_mut().zip(1..) {
            socket
                .send(&Reply::Ok(MessageList(column(rank))), &deadline)
                .map_err(|error| error.during(format_args!("answering rank {rank}")))?;
        }
        Ok(column(0))
    }
}

#[cfg(test)]
mod fuzz;
