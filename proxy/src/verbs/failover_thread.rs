//! The thread that runs a rank's broker and reads its devices' events. It sleeps until something
//! fails. Being a thread, it answers peers whether or not this rank's transports are being stepped.

use super::connection::Connection;
use super::events::{self, Event};
use super::failover_network::{ControlAddress, LaneNotice, VerbsNetwork};
use super::nic::Nic;
use super::options::Options;
use crate::error::{SetupError, Status};
use crate::failover::{FailoverCounters, FailoverProtocol, LaneKey, LaneRegistration};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// While a lane is moving or away.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// Runs on the warden's thread, and is given the time.
type Task = Box<dyn FnOnce(&mut FailoverProtocol<VerbsNetwork>, Duration) + Send>;

pub struct FailoverThread {
    pub options: Options,
    pub control_address: ControlAddress,
    next_key: AtomicU32,
    counters: Mutex<FailoverCounters>,
    tasks: Option<Sender<Task>>,
    wakeup: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl FailoverThread {
    pub fn spawn(nics: &[Arc<Nic>], options: &Options) -> Result<Self, SetupError> {
        for nic in nics.iter() {
            events::set_nonblocking(nic)?;
        }
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let wakeup = Arc::new(wakeup.map_err(SetupError::during("eventfd"))?);
        let failover_network = VerbsNetwork::new(nics, options);
        let control_address = failover_network.own.clone();
        let search_timeout = options.failover.unwrap_or_default();
        let protocol = FailoverProtocol::new(failover_network, nics.len() as u8, search_timeout);
        let (tasks, tasks_in) = mpsc::channel();
        let heard = wakeup.clone();
        let thread = thread::Builder::new()
            .name(format!("gin-nics-{}", options.rank))
            .spawn(move || run(protocol, &tasks_in, &heard))
            .map_err(SetupError::during("starting the thread that watches the NICs"))?;
        Ok(Self {
            options: options.clone(),
            control_address,
            next_key: AtomicU32::new(0),
            counters: Mutex::default(),
            tasks: Some(tasks),
            wakeup,
            thread: Some(thread),
        })
    }

    /// Keys for a transport's lanes.
    pub fn reserve(&self, lanes: usize) -> Range<u32> {
        let first = self.next_key.fetch_add(lanes as u32, Ordering::Relaxed);
        first..first + lanes as u32
    }

    pub fn counters(&self) -> MutexGuard<'_, FailoverCounters> {
        self.counters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn register(
        &self,
        lanes: Vec<LaneRegistration<Arc<Connection>>>,
        peer_addresses: Vec<(usize, ControlAddress)>,
        tasks_in: Sender<LaneNotice>,
    ) {
        self.run_on_thread(move |protocol, _| {
            protocol.network.peer_addresses.extend(peer_addresses);
            for lane in lanes {
                protocol.network.notice_senders.insert(lane.lane, tasks_in.clone());
                protocol.register(lane);
            }
        });
    }

    pub fn move_lane(&self, lane: LaneKey, avoid_path: bool) {
        self.run_on_thread(move |protocol, now| protocol.move_lane(lane, avoid_path, now));
    }

    /// The receiver's channel closes once the thread holds none of the lanes' connections.
    pub fn forget(&self, keys: Range<u32>) -> Receiver<()> {
        for key in keys.clone() {
            self.counters().forget(LaneKey(key));
        }
        let (done, wait) = mpsc::channel();
        self.run_on_thread(move |protocol, _| {
            for lane in keys.map(LaneKey) {
                protocol.forget(lane);
                protocol.network.notice_senders.remove(&lane);
            }
            drop(done);
        });
        wait
    }

    fn run_on_thread(
        &self,
        task: impl FnOnce(&mut FailoverProtocol<VerbsNetwork>, Duration) + Send + 'static,
    ) {
        if self.tasks.as_ref().is_some_and(|tasks| tasks.send(Box::new(task)).is_ok()) {
            self.wake();
        }
    }

    fn wake(&self) {
        let _ = rustix::io::write(&*self.wakeup, &1_u64.to_ne_bytes()); // If full, it rings already.
    }
}

impl Drop for FailoverThread {
    fn drop(&mut self) {
        self.tasks = None;
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

fn run(mut protocol: FailoverProtocol<VerbsNetwork>, tasks_in: &Receiver<Task>, wakeup: &OwnedFd) {
    let started = Instant::now();
    loop {
        sleep(&protocol, wakeup);
        // Taken first and handled last, so that they are judged by all that happened before them.
        let messages = protocol.network.receive();
        loop {
            match tasks_in.try_recv() {
                Ok(task) => task(&mut protocol, started.elapsed()),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
        for (index, nic) in protocol.network.nics.clone().iter().enumerate() {
            while !protocol.network.lost[index]
                && let Some((event, status)) = events::next(nic)
            {
                handle_event(&mut protocol, nic, event, &status);
            }
        }
        for (from, message) in messages {
            protocol.receive(from, message, started.elapsed());
        }
        protocol.tick(started.elapsed());
    }
}

fn sleep(protocol: &FailoverProtocol<VerbsNetwork>, wakeup: &OwnedFd) {
    let VerbsNetwork { nics, lost, datagrams, .. } = &protocol.network;
    let mut watched = vec![PollFd::new(wakeup, PollFlags::IN)];
    for index in (0..nics.len()).filter(|&index| !lost[index]) {
        let arrivals = datagrams.get(index).map(|datagrams| datagrams.descriptor());
        let both = arrivals.into_iter().chain([events::descriptor(&nics[index])]);
        watched.extend(both.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN)));
    }
    // Waking for nothing does no harm, and the bell need not have rung.
    let _ = poll(&mut watched, protocol.is_busy().then_some(&TICK));
    let _ = rustix::io::read(wakeup, &mut [0; 8]);
}

/// `event` is from the device of `source`, which may have other ports in use.
fn handle_event(
    protocol: &mut FailoverProtocol<VerbsNetwork>,
    source: &Nic,
    event: Event,
    status: &Status,
) {
    tracing::info!("{status}");
    let nics = protocol.network.nics.clone();
    let ports = nics.iter().filter(|nic| Arc::ptr_eq(&nic.context, &source.context));
    let numbered = |number| ports.clone().filter(move |nic| nic.port.number == number);
    match event {
        Event::PortUp(port) => {
            for nic in numbered(port) {
                protocol.port_is_up(nic.index);
            }
        }
        Event::PortDown(port) => {
            for nic in numbered(port) {
                protocol.port_is_down(nic.index, status);
            }
        }
        // An address handle names its GID by an index.
        Event::GidsChanged => protocol.network.addresses = Default::default(),
        Event::DeviceLost => {
            for nic in ports {
                protocol.network.lost[usize::from(nic.index)] = true;
                protocol.port_is_down(nic.index, status);
                protocol.lose(|connection| connection.pair.local.nic == nic.index, status, false);
            }
        }
        Event::CompletionQueueLost(queue) => {
            protocol.lose(
                |end| end.resources.completions.handle.get() as usize == queue,
                status,
                false,
            );
        }
        Event::PairLost(pair) | Event::PairMisused(pair) => {
            let is_fatal = matches!(event, Event::PairMisused(_));
            protocol.lose(|end| end.pair.handle.get() as usize == pair, status, is_fatal);
        }
    }
}
