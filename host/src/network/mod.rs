//! A connected transport and its proxy threads, behind a trait that hides which transport it is.

mod control;
pub mod paths;
#[cfg(feature = "verbs")]
pub mod verbs_options;

pub use control::{Control, Step};

use crate::monitor::Monitor;
use gin_base::error::{Error, ErrorKind, Result, aborted, fail};
use gin_base::logging::warn;
use gin_device::abi::WindowId;
use gin_proxy::failover::Failovers;
use gin_proxy::{
    Allgather, Allocation, Drain, Engine, Fabric, Health, Memory, Offer, Proxy, Traffic, Transport,
    Usage,
};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};

pub type Prepare<'a> = dyn FnMut(Vec<Option<Arc<Allocation>>>) -> Result<()> + 'a;

/// What the rest of the crate does with a network.
pub trait Network: Send + Sync {
    fn control(&self) -> &dyn Control;
    fn failovers(&self) -> Failovers;
    /// Whether the data of some window, past or present, moves through the GPU's inbox.
    fn uses_inbox(&self) -> bool {
        false
    }
    /// Collective. Lets kernels use the allocation as window `id`, and says how it was registered.
    /// `lens` has each rank's bytes, and `prepare` gets the copies that are mapped here.
    fn add_window(
        &self,
        id: WindowId,
        lens: &Arc<[u64]>,
        allocation: Result<Arc<Allocation>>,
        prepare: &mut Prepare,
    ) -> Result<(Arc<Allocation>, String)>;
    fn remove_window(&self, id: WindowId) -> Result<()>;
    /// Waits for what is in the rings to complete, and says why work was discarded if any was.
    fn drain(&self, limit: Duration) -> Result<()>;
    /// Waits for what is in the rings to complete or be discarded.
    fn settle(&self) -> Result<()>;
    /// By peer, unless a proxy thread does not answer within `patience`.
    fn traffic(&self, patience: Duration) -> Option<Vec<Traffic>>;
    /// Forgets discards, and restarts the ring of each listed context at its ticket.
    fn recover(&self, restarts: Vec<(usize, u64)>) -> Result<()>;
}

/// How a wait for an engine's rings ends, if it does now. `passed` is its limit, once that has.
pub fn drain_verdict<T: Transport>(
    engine: &mut Engine<T>,
    drain: &mut Drain,
    health: &Health,
    passed: Option<Duration>,
) -> Option<Result<()>> {
    if engine.drained(drain) {
        return Some(Ok(()));
    } else if health.aborted() {
        return Some(Err(aborted()));
    }
    let limit = passed?;
    let peers = engine.dispatcher().busy_peers();
    let message =
        format!("operations with ranks {peers:?} were not complete {limit:?} after the kernel");
    Some(Err(Error::new(ErrorKind::Timeout, message)))
}

type Judge<T> = fn(&Engine<T>, Result<()>) -> Result<()>;

pub struct ProxyNetwork<F: Fabric> {
    pub proxies: Vec<Proxy<F::Transport>>,
    pub control: Mutex<Allgather<F::Transport>>,
    pub fabric: F,
    pub timeout: Duration,
    pub monitor: Monitor,
    pub allow_fallback: bool,
    pub warned_of_staging: Once,
    /// Whether some peer's path has the proxies copy all data: shm or tcp.
    pub proxies_copy: bool,
    pub uses_inbox: AtomicBool,
}

impl<F: Fabric> ProxyNetwork<F> {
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

    /// Waits for what is in the rings, and gives each thread's outcome to `judge`.
    fn await_rings(&self, limit: Duration, judge: Judge<F::Transport>) -> Result<()> {
        let end = Instant::now() + limit;
        let monitor = self.monitor.clone();
        let mut drain = Drain::default();
        let outcomes = self.ask_each(move |engine| {
            let outcome = drain_verdict(
                engine,
                &mut drain,
                &monitor.0,
                (Instant::now() >= end).then_some(limit),
            )?;
            Some(judge(engine, outcome))
        });
        outcomes?.into_iter().collect()
    }

    /// Has every proxy thread run a copy of `task` until it answers.
    fn ask_each<R: Send + 'static>(
        &self,
        task: impl FnMut(&mut Engine<F::Transport>) -> Option<R> + Clone + Send + 'static,
    ) -> Result<Vec<R>> {
        let answers: Vec<_> = self.proxies.iter().map(|proxy| proxy.ask(task.clone())).collect();
        // Tasks end by themselves within the timeout. This catches a thread that is stuck or dead.
        let end = Instant::now() + self.timeout + Duration::from_secs(1);
        let answer = |answer: &std::sync::mpsc::Receiver<R>| {
            answer.recv_timeout(end.saturating_duration_since(Instant::now())).or_else(|_| {
                self.monitor.async_error()?;
                fail!(Timeout, "a proxy thread does not answer")
            })
        };
        answers.iter().map(answer).collect()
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
    ) -> Result<(Arc<Allocation>, String)> {
        let offered = allocation
            .and_then(|allocation| Ok((self.fabric.offer(&allocation, Usage::Data)?, allocation)));
        let ((Offer { held, mut registration, .. }, allocation), keys) =
            self.control().share(Step::Window, offered, |(offer, _)| offer.key.clone())?;
        let memory: Memory = allocation.memory();
        let installed = self.fabric.attach(&held, &keys).map_err(Error::from).and_then(|region| {
            let why_staged = self.fabric.why_staged(&region);
            if memory == Memory::Device && (self.proxies_copy || why_staged.is_some()) {
                self.uses_inbox.store(true, Ordering::Relaxed);
            }
            if let Some(why) = why_staged {
                self.fall_back_to_staging(&why)?;
                registration = format!("staged through host memory ({why})");
            }
            prepare((0..lens.len()).map(|rank| self.fabric.mapped(&region, rank)).collect())?;
            let lens = lens.clone();
            self.ask_each(move |engine| {
                engine.dispatcher().add_window(id, lens.clone(), memory, region.clone());
                Some(())
            })
        });
        // Until this returns, a peer may still be opening what is held.
        if let Err(error) = self.control().confirm(Step::Window, installed) {
            self.remove_window(id)?;
            return Err(error);
        }
        Ok((allocation, registration))
    }

    fn remove_window(&self, id: WindowId) -> Result<()> {
        // The regions come back here to be freed, since that can take long and call the GPU's driver.
        self.ask_each(move |engine| Some(engine.dispatcher().remove_window(id))).map(drop)
    }

    fn drain(&self, limit: Duration) -> Result<()> {
        self.await_rings(limit, |engine, outcome| {
            engine.discarded().map_or(outcome, |cause| Err(Error::from(&*cause)))
        })
    }

    fn settle(&self) -> Result<()> {
        self.await_rings(self.timeout, |_, outcome| outcome)
    }

    fn traffic(&self, patience: Duration) -> Option<Vec<Traffic>> {
        let mut total = Vec::new();
        for proxy in &self.proxies {
            let answer = proxy.ask(|engine| Some(engine.dispatcher().traffic()));
            let peers = answer.recv_timeout(patience).ok()?;
            total.resize(peers.len(), Traffic::default());
            for (total, peer) in total.iter_mut().zip(peers) {
                total.add(peer);
            }
        }
        Some(total)
    }

    fn recover(&self, restarts: Vec<(usize, u64)>) -> Result<()> {
        let done = self.ask_each(move |engine| {
            engine.recover(|context| {
                restarts.iter().find(|restart| restart.0 == context).map(|restart| restart.1)
            });
            Some(())
        });
        done.map(drop)
    }
}
