//! A new communicator for the ranks that are left.

use super::Setup;
use crate::bootstrap::Deadline;
use crate::communicator::{Communicator, Shrinker};
use crate::failure::watch::{Quorum, Survivors};
use crate::monitor::Monitor;
use crate::runtime::Runtime;
use gin_base::config::Config;
use gin_base::error::{Result, fail};
use gin_base::job::{Job, Token, listen_on_free_port};
use gin_proxy::SetupError;
use std::net::IpAddr;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

/// How soon a set-up hears of what the old communicator knows.
const RELAY_INTERVAL: Duration = Duration::from_millis(5);

/// What a communicator keeps of how it was made.
pub(crate) struct Origin {
    pub config: Config,
    pub token: Token,
    /// Where the other ranks reach this one.
    pub address: IpAddr,
}

impl Shrinker for Origin {
    /// Each attempt but the last has lost a rank, so their number is bounded.
    fn shrink(&self, runtime: &Runtime, quorum: Quorum) -> Result<Communicator> {
        let watch = &runtime.watch;
        let timeout = self.config.timeout;
        watch.give_up();
        loop {
            let before = watch.present();
            let mut listener = None;
            let survivors = watch.gather_survivors(
                quorum,
                &Deadline::new(timeout, &runtime.monitor),
                || {
                    let (root, bound) = listen_on_free_port(self.address)?;
                    listener = Some(bound);
                    Ok(root.to_string())
                },
            )?;
            let job = self.job_of(runtime.rank(), &survivors)?;
            let connected = self.connect(runtime, &Job { listener, ..job }, &survivors);
            let deadline = Deadline::new(timeout, &runtime.monitor);
            let error = match watch.agree_on(&survivors, connected, &deadline) {
                Ok(comm) => {
                    // The network may have split since the plan was made.
                    watch.confirm_quorum(quorum, &survivors.members)?;
                    return Ok(comm.descended_from(survivors.members));
                }
                Err(error) => error,
            };
            runtime.monitor.check_alive()?;
            let now = watch.present();
            if now == before && survivors.members.iter().all(|member| now.contains(member)) {
                return Err(error);
            }
        }
    }
}

impl Origin {
    fn job_of(&self, old_rank: usize, survivors: &Survivors) -> Result<Job> {
        let Survivors { members, root, .. } = survivors;
        let Some(rank) = members.iter().position(|&member| member == old_rank) else {
            fail!(
                PeerFailed,
                "the other ranks have given rank {old_rank} up, and go on without it"
            );
        };
        Job::assemble(rank, members.len(), root.parse()?, self.token.clone())
    }

    /// Until the new communicator has a watch, only the old one's can tell a dead rank from a late one.
    fn connect(&self, runtime: &Runtime, job: &Job, survivors: &Survivors) -> Result<Communicator> {
        let setup = Setup::new(job, &self.config).on_device(runtime.device.clone());
        let monitor = setup.monitor();
        let (connecting, done) = mpsc::channel();
        thread::scope(|scope| {
            let relay = move || relay(runtime, survivors, &monitor, &done);
            let started =
                thread::Builder::new().name("gin-shrink".into()).spawn_scoped(scope, relay);
            started.map_err(SetupError::during("starting a thread"))?;
            let _connecting = connecting;
            setup.connect_without_dump() // Its ranks have other numbers than those in the other dumps.
        })
    }
}

/// Ends the set-up behind `new` once it cannot succeed, unless `done` closes first.
fn relay(old: &Runtime, survivors: &Survivors, new: &Monitor, done: &Receiver<()>) {
    while done.recv_timeout(RELAY_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        if old.monitor.0.aborted() {
            return new.abort();
        } else if let Some(failure) = old.watch.setback(survivors) {
            new.0.record_failure(failure);
            return;
        }
    }
}
