//! The real [`Network`]: a fabric, and the proxy threads that drive its transports.

use super::control::{Control, Step};
use super::interface::{AddedWindow, Network, Prepare, drain_verdict};
use super::registration::{OfferedMemory, Registration, share_keys};
use crate::monitor::Monitor;
use gin_base::error::{Error, Result, fail};
use gin_base::logging::warn;
use gin_device::abi::WindowId;
use gin_proxy::failover::Failovers;
use gin_proxy::{Allgather, Allocation, Drain, Engine, Fabric, Memory, Proxy, Traffic, Usage};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};

/// A connected fabric with its proxy threads.
pub struct ProxyNetwork<F: Fabric> {
    pub proxies: Vec<Proxy<F::Transport>>,
    /// The host's allgather, which has a transport of its own. It is `None` once it has been closed.
    pub control: Mutex<Option<Allgather<F::Transport>>>,
    pub fabric: F,
    pub timeout: Duration,
    pub monitor: Monitor,
    /// The setting of that name.
    pub allow_fallback: bool,
    pub warned_of_staging: Once,
    /// Whether some peer's path has the proxies copy all data: shm or tcp.
    pub proxies_copy: bool,
    /// What [`Network::uses_inbox`] returns.
    pub uses_inbox: AtomicBool,
}

/// What a wait for the rings makes of operations that an engine has discarded.
#[derive(Clone, Copy, PartialEq)]
enum Discards {
    Fail,
    Ignore,
}

impl<F: Fabric> ProxyNetwork<F> {
    /// Attaches all ranks' copies of a window, and gives it to each engine. Returns a description of
    /// how it was registered.
    fn install_window(
        &self,
        id: WindowId,
        lens: &Arc<[u64]>,
        registration: &Registration<F>,
        prepare: &mut Prepare,
    ) -> Result<(String, bool)> {
        let region = registration.attach(&self.fabric)?;
        let memory = registration.own.allocation.memory();
        let why_staged = self.fabric.why_staged(&region);
        if memory == Memory::Device && (self.proxies_copy || why_staged.is_some()) {
            self.uses_inbox.store(true, Ordering::Relaxed);
        }
        let description = match why_staged {
            Some(why) => {
                self.fall_back_to_staging(&why)?;
                format!("staged through host memory ({why})")
            }
            None => registration.own.offer.registration.clone(),
        };
        let is_mapped =
            prepare((0..lens.len()).map(|rank| self.fabric.mapped(&region, rank)).collect())?;
        let lens = lens.clone();
        self.run_on_each_engine(move |engine| {
            engine.dispatcher().add_window(id, lens.clone(), memory, region.clone());
            Some(())
        })?;
        Ok((description, is_mapped))
    }

    /// Warns once that a window is staged, or fails if the settings forbid that.
    fn fall_back_to_staging(&self, why: &str) -> Result<()> {
        if !self.allow_fallback {
            fail!(
                Setup,
                "the window would be staged through host memory, which GIN_ALLOW_FALLBACK forbids: {why}"
            );
        }
        self.warned_of_staging.call_once(|| {
            warn(format_args!("a window is staged through host memory, which is slower: {why}"))
        });
        Ok(())
    }

    /// Waits up to `limit` for the operations that are in the rings now.
    fn wait_for_rings(&self, limit: Duration, discards: Discards) -> Result<()> {
        let end = Instant::now() + limit;
        let monitor = self.monitor.clone();
        let mut drain = Drain::default();
        let outcomes = self.run_on_each_engine(move |engine| {
            let expired = (Instant::now() >= end).then_some(limit);
            let outcome = drain_verdict(engine, &mut drain, &monitor.0, expired)?;
            match engine.discarded() {
                Some(cause) if discards == Discards::Fail => Some(Err(Error::from(&*cause))),
                _ => Some(outcome),
            }
        })?;
        outcomes.into_iter().collect()
    }

    /// Has each proxy thread call its own copy of `task` between its engine's steps, until that
    /// returns a result. Returns the results by thread.
    fn run_on_each_engine<R: Send + 'static>(
        &self,
        task: impl FnMut(&mut Engine<F::Transport>) -> Option<R> + Clone + Send + 'static,
    ) -> Result<Vec<R>> {
        let answers: Vec<_> = self.proxies.iter().map(|proxy| proxy.ask(task.clone())).collect();
        // Tasks end by themselves within the timeout. This catches a thread that is stuck or dead.
        let end = Instant::now() + self.timeout + Duration::from_secs(1);
        let mut results = Vec::with_capacity(answers.len());
        for answer in &answers {
            let Ok(result) = answer.recv_timeout(end.saturating_duration_since(Instant::now()))
            else {
                self.monitor.async_error()?;
                fail!(Timeout, "a proxy thread does not answer");
            };
            results.push(result);
        }
        Ok(results)
    }
}

impl<F: Fabric> Network for ProxyNetwork<F> {
    fn control(&self) -> &dyn Control {
        &self.control
    }

    fn failovers(&self) -> Failovers {
        self.fabric.failovers()
    }

    fn uses_inbox(&self) -> bool {
        self.uses_inbox.load(Ordering::Relaxed)
    }

    fn add_window(
        &self,
        id: WindowId,
        lens: &Arc<[u64]>,
        allocation: Result<Arc<Allocation>>,
        prepare: &mut Prepare,
    ) -> Result<AddedWindow> {
        let own = allocation.and_then(|own| OfferedMemory::new(&self.fabric, own, Usage::Data));
        let (registration, _) = share_keys(self.control(), Step::Window, own, |_| ())?;
        let installed = self.install_window(id, lens, &registration, prepare);
        match self.control().share(Step::Window, installed, |&(_, is_mapped)| is_mapped) {
            Ok(((description, _), is_mapped)) => Ok(AddedWindow {
                allocation: registration.own.allocation,
                registration: description,
                is_mapped_by_direct_peers: !is_mapped.contains(&false),
            }),
            Err(error) => {
                self.remove_window(id)?;
                Err(error)
            }
        }
    }

    fn remove_window(&self, id: WindowId) -> Result<()> {
        // The regions come back to this thread to be dropped, since that can take long and can call
        // the GPU's driver.
        let regions =
            self.run_on_each_engine(move |engine| Some(engine.dispatcher().remove_window(id)))?;
        drop(regions);
        Ok(())
    }

    fn drain(&self, limit: Duration) -> Result<()> {
        self.wait_for_rings(limit, Discards::Fail)
    }

    fn settle(&self) -> Result<()> {
        self.wait_for_rings(self.timeout, Discards::Ignore)
    }

    fn traffic(&self, limit: Duration) -> Option<Vec<Traffic>> {
        let mut totals = Vec::new();
        for proxy in &self.proxies {
            let answer = proxy.ask(|engine| Some(engine.dispatcher().traffic()));
            let by_peer = answer.recv_timeout(limit).ok()?;
            totals.resize(by_peer.len(), Traffic::default());
            for (total, traffic) in totals.iter_mut().zip(by_peer) {
                total.add(traffic);
            }
        }
        Some(totals)
    }

    fn close(&self) {
        for proxy in &self.proxies {
            proxy.stop();
        }
        // A thread that is still in an exchange sends that transport's acknowledgements itself.
        if let Ok(mut control) = self.control.try_lock() {
            *control = None;
        }
    }

    fn recover(&self, restarts: Vec<(usize, u64)>) -> Result<()> {
        self.run_on_each_engine(move |engine| {
            engine.recover(|context| {
                let (_, ticket) = restarts.iter().find(|(restarted, _)| *restarted == context)?;
                Some(*ticket)
            });
            Some(())
        })?;
        Ok(())
    }
}
