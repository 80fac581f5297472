//! The real sockets and threads behind `shrink`, whose protocol is in `failure/shrink.rs`.

use super::Setup;
use crate::communicator::{Communicator, Shrinker};
use crate::failure::{self, FailureHandler, Quorum, ShrinkEnvironment, ShrinkPlan};
use crate::monitor::Monitor;
use crate::runtime::Runtime;
use gin_base::job::{Job, Token, listen_on_free_port};
use gin_base::{Config, Result, interface};
use gin_proxy::SetupError;
use std::net::{IpAddr, TcpListener};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

/// How often `shrink` looks at the gossip that has arrived.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// What a communicator keeps of its set-up, so as to set up a smaller one.
pub(crate) struct SavedSetup {
    pub config: Config,
    pub token: Token,
    /// Where the other ranks reach this one.
    pub address: IpAddr,
}

impl Shrinker for SavedSetup {
    fn shrink(&self, runtime: &Runtime, quorum: Quorum) -> Result<Communicator> {
        let mut environment = RealEnvironment { saved: self, old: runtime, listener: None };
        failure::shrink(&runtime.failures, &mut environment, quorum, runtime.timeout)
    }
}

/// Connects the survivors through the ordinary set-up.
struct RealEnvironment<'a> {
    saved: &'a SavedSetup,
    old: &'a Runtime,
    /// The socket at which the members meet, between `listen` and `connect`.
    listener: Option<Arc<TcpListener>>,
}

impl RealEnvironment<'_> {
    /// This host's address on another interface, if the plan asks for that and there is one.
    fn other_address(&self, plan: &ShrinkPlan) -> Option<IpAddr> {
        let SavedSetup { config, address, .. } = self.saved;
        plan.uses_other_interface.then(|| interface::alternative_to(*address, config))?
    }
}

impl ShrinkEnvironment for RealEnvironment<'_> {
    type Communicator = Communicator;

    fn wait(&mut self, limit: Duration, _: &[usize]) -> Result<()> {
        thread::sleep(limit.min(POLL_INTERVAL));
        Ok(())
    }

    fn is_interface_down(&self) -> bool {
        !interface::is_up(self.saved.address)
    }

    fn listen(&mut self, plan: &ShrinkPlan) -> Result<String> {
        let address = self.other_address(plan).unwrap_or(self.saved.address);
        let (root, listener) = listen_on_free_port(address)?;
        self.listener = Some(listener);
        Ok(root.to_string())
    }

    fn connect(&mut self, plan: &ShrinkPlan, rank: usize) -> Result<Communicator> {
        let SavedSetup { config, token, .. } = self.saved;
        let mut job = Job::assemble(rank, plan.members.len(), plan.root.parse()?, token.clone())?;
        job.listener = self.listener.take();
        let mut setup = Setup::new(&job, config).on_device(Arc::clone(&self.old.device));
        setup.address = self.other_address(plan);
        let old = &*self.old.failures;
        let new = setup.monitor();
        let (connecting, done) = mpsc::channel();
        thread::scope(|scope| {
            // Dropping this ends the thread.
            let _connecting = connecting;
            thread::Builder::new()
                .name("gin-shrink".into())
                .spawn_scoped(scope, move || relay_failures(old, plan, &new, &done))
                .map_err(SetupError::during("starting a thread"))?;
            // A dump would mislead, since its ranks have other numbers than those in the other dumps.
            Ok(setup.connect_without_dump()?.with_former_ranks(plan.members.clone()))
        })
    }
}

/// Ends the set-up behind `new` once the old communicator knows that it cannot succeed, unless `done`
/// closes first.
fn relay_failures(old: &FailureHandler, plan: &ShrinkPlan, new: &Monitor, done: &Receiver<()>) {
    while done.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        if old.health().aborted() {
            return new.abort();
        }
        if let Some(failure) = old.shrink_obstacle(plan) {
            new.0.record_failure(failure);
            return;
        }
    }
}
