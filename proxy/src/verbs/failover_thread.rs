//! The thread that runs a rank's failover protocol and reads its devices' asynchronous events.
//!
//! It sleeps until something fails. Because it is a thread of its own, it answers peers even while
//! none of this rank's transports is being stepped.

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

/// How often the protocol is ticked while a lane is failing over or on a detour.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

type Protocol = FailoverProtocol<VerbsNetwork>;

/// A call for the thread to make. Its second argument is the current time.
type Task = Box<dyn FnOnce(&mut Protocol, Duration) + Send>;

/// A handle to the failover thread, which all of a rank's verbs transports share. Dropping it stops
/// the thread.
pub struct FailoverThread {
    pub options: Options,
    pub control_address: ControlAddress,
    next_key: AtomicU32,
    counters: Mutex<FailoverCounters>,
    tasks: Option<Sender<Task>>,
    /// An eventfd that wakes the thread when it has a task.
    wakeup: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl FailoverThread {
    pub fn spawn(nics: &[Arc<Nic>], options: &Options) -> Result<Self, SetupError> {
        for nic in nics {
            events::set_nonblocking(nic)?;
        }
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let wakeup = Arc::new(wakeup.map_err(SetupError::during("eventfd"))?);
        let network = VerbsNetwork::new(nics, options);
        let control_address = network.own.clone();
        let search_timeout = options.failover.unwrap_or_default();
        let protocol = FailoverProtocol::new(network, nics.len() as u8, search_timeout);
        let (tasks, task_queue) = mpsc::channel();
        let thread_wakeup = wakeup.clone();
        let thread = thread::Builder::new()
            .name(format!("gin-nics-{}", options.rank))
            .spawn(move || run(protocol, &task_queue, &thread_wakeup))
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

    /// Allocates keys for a transport's lanes.
    pub fn reserve(&self, lanes: usize) -> Range<u32> {
        let first = self.next_key.fetch_add(lanes as u32, Ordering::Relaxed);
        first..first + lanes as u32
    }

    pub fn counters(&self) -> MutexGuard<'_, FailoverCounters> {
        self.counters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Hands connected lanes to the protocol. Notices for them go to `notices`.
    pub fn register(
        &self,
        lanes: Vec<LaneRegistration<Arc<Connection>>>,
        peer_addresses: Vec<(usize, ControlAddress)>,
        notices: Sender<LaneNotice>,
    ) {
        self.run_on_thread(move |protocol, _| {
            protocol.network.peer_addresses.extend(peer_addresses);
            for lane in lanes {
                protocol.network.notice_senders.insert(lane.lane, notices.clone());
                protocol.register(lane);
            }
        });
    }

    /// Asks the protocol for a new connection. With `avoid_path`, the current path is tried last.
    pub fn move_lane(&self, lane: LaneKey, avoid_path: bool) {
        self.run_on_thread(move |protocol, now| protocol.move_lane(lane, avoid_path, now));
    }

    /// Removes lanes from the protocol. The returned channel closes once the thread has dropped
    /// their connections.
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

    fn run_on_thread(&self, task: impl FnOnce(&mut Protocol, Duration) + Send + 'static) {
        if self.tasks.as_ref().is_some_and(|tasks| tasks.send(Box::new(task)).is_ok()) {
            self.wake();
        }
    }

    fn wake(&self) {
        // The write fails only if the counter is full, and then the thread wakes anyway.
        let _ = rustix::io::write(&*self.wakeup, &1_u64.to_ne_bytes());
    }
}

impl Drop for FailoverThread {
    fn drop(&mut self) {
        self.tasks = None;
        self.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn run(mut protocol: Protocol, task_queue: &Receiver<Task>, wakeup: &OwnedFd) {
    let started = Instant::now();
    loop {
        sleep(&protocol, wakeup);
        // Messages are received first and handled last, so that every task and event that came
        // before them has been applied.
        let messages = protocol.network.receive();
        loop {
            match task_queue.try_recv() {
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
        for (peer, path, message) in messages {
            protocol.receive(peer, path, message, started.elapsed());
        }
        protocol.tick(started.elapsed());
    }
}

/// Waits for a task, a datagram, a device's event or the next tick.
fn sleep(protocol: &Protocol, wakeup: &OwnedFd) {
    let VerbsNetwork { nics, lost, datagrams, .. } = &protocol.network;
    let mut watched = vec![PollFd::new(wakeup, PollFlags::IN)];
    for index in (0..nics.len()).filter(|&index| !lost[index]) {
        if let Some(socket) = datagrams.get(index) {
            watched.push(PollFd::from_borrowed_fd(socket.descriptor(), PollFlags::IN));
        }
        watched.push(PollFd::from_borrowed_fd(events::descriptor(&nics[index]), PollFlags::IN));
    }
    // Both errors can be ignored: a spurious wake-up does no harm, and the eventfd may be empty.
    let _ = poll(&mut watched, protocol.is_busy().then_some(&TICK));
    let _ = rustix::io::read(wakeup, &mut [0; 8]);
}

/// Tells the protocol of an event. It is from the device of `source`, and may concern another port
/// of that device.
fn handle_event(protocol: &mut Protocol, source: &Nic, event: Event, status: &Status) {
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
        // An address handle names its GID by an index, which may have changed.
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
