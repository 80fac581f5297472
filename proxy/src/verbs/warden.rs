//! The thread that runs a rank's broker and reads its devices' events. It sleeps until something
//! fails. Being a thread, it answers peers whether or not this rank's transports are being stepped.

use super::connection::Connection;
use super::events::{self, Event};
use super::nic::Nic;
use super::options::Options;
use super::switchboard::{Contact, Mail, Switchboard};
use crate::error::{SetupError, Status};
use crate::failover::{Broker, Enrolment, LaneKey, Tally};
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
type Task = Box<dyn FnOnce(&mut Broker<Switchboard>, Duration) + Send>;

pub struct Warden {
    pub options: Options,
    pub contact: Contact,
    next_key: AtomicU32,
    tally: Mutex<Tally>,
    tasks: Option<Sender<Task>>,
    bell: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Warden {
    pub fn spawn(nics: &[Arc<Nic>], options: &Options) -> Result<Self, SetupError> {
        for nic in nics.iter() {
            events::never_block(nic)?;
        }
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = Arc::new(bell.map_err(SetupError::during("eventfd"))?);
        let switchboard = Switchboard::new(nics, options);
        let contact = switchboard.own.clone();
        let patience = options.failover.unwrap_or_default();
        let broker = Broker::new(switchboard, nics.len() as u8, patience);
        let (tasks, inbox) = mpsc::channel();
        let heard = bell.clone();
        let thread = thread::Builder::new()
            .name(format!("gin-nics-{}", options.rank))
            .spawn(move || run(broker, &inbox, &heard))
            .map_err(SetupError::during("starting the thread that watches the NICs"))?;
        Ok(Self {
            options: options.clone(),
            contact,
            next_key: AtomicU32::new(0),
            tally: Mutex::default(),
            tasks: Some(tasks),
            bell,
            thread: Some(thread),
        })
    }

    /// Keys for a transport's lanes.
    pub fn reserve(&self, lanes: usize) -> Range<u32> {
        let first = self.next_key.fetch_add(lanes as u32, Ordering::Relaxed);
        first..first + lanes as u32
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn enrol(
        &self,
        lanes: Vec<Enrolment<Arc<Connection>>>,
        contacts: Vec<(usize, Contact)>,
        inbox: Sender<Mail>,
    ) {
        self.ask(move |broker, _| {
            broker.network.contacts.extend(contacts);
            for lane in lanes {
                broker.network.inboxes.insert(lane.lane, inbox.clone());
                broker.enrol(lane);
            }
        });
    }

    pub fn move_lane(&self, lane: LaneKey, shun: bool) {
        self.ask(move |broker, now| broker.move_lane(lane, shun, now));
    }

    /// The receiver's channel closes once the thread holds none of the lanes' connections.
    pub fn forget(&self, keys: Range<u32>) -> Receiver<()> {
        for key in keys.clone() {
            self.tally().forget(LaneKey(key));
        }
        let (done, wait) = mpsc::channel();
        self.ask(move |broker, _| {
            for lane in keys.map(LaneKey) {
                broker.forget(lane);
                broker.network.inboxes.remove(&lane);
            }
            drop(done);
        });
        wait
    }

    fn ask(&self, task: impl FnOnce(&mut Broker<Switchboard>, Duration) + Send + 'static) {
        if self.tasks.as_ref().is_some_and(|tasks| tasks.send(Box::new(task)).is_ok()) {
            self.ring();
        }
    }

    fn ring(&self) {
        let _ = rustix::io::write(&*self.bell, &1_u64.to_ne_bytes()); // If full, it rings already.
    }
}

impl Drop for Warden {
    fn drop(&mut self) {
        self.tasks = None;
        self.ring();
        self.thread.take().map(JoinHandle::join);
    }
}

fn run(mut broker: Broker<Switchboard>, inbox: &Receiver<Task>, bell: &OwnedFd) {
    let started = Instant::now();
    loop {
        sleep(&broker, bell);
        // Taken first and handled last, so that they are judged by all that happened before them.
        let messages = broker.network.receive();
        loop {
            match inbox.try_recv() {
                Ok(task) => task(&mut broker, started.elapsed()),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
        for (index, nic) in broker.network.nics.clone().iter().enumerate() {
            while !broker.network.lost[index]
                && let Some((event, status)) = events::next(nic)
            {
                react(&mut broker, nic, event, &status);
            }
        }
        for (from, message) in messages {
            broker.receive(from, message, started.elapsed());
        }
        broker.tick(started.elapsed());
    }
}

fn sleep(broker: &Broker<Switchboard>, bell: &OwnedFd) {
    let Switchboard { nics, lost, datagrams, .. } = &broker.network;
    let mut watched = vec![PollFd::new(bell, PollFlags::IN)];
    for index in (0..nics.len()).filter(|&index| !lost[index]) {
        let arrivals = datagrams.get(index).map(|datagrams| datagrams.descriptor());
        let both = arrivals.into_iter().chain([events::descriptor(&nics[index])]);
        watched.extend(both.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN)));
    }
    // Waking for nothing does no harm, and the bell need not have rung.
    let _ = poll(&mut watched, broker.is_busy().then_some(&TICK));
    let _ = rustix::io::read(bell, &mut [0; 8]);
}

/// `event` is from the device of `source`, which may have other ports in use.
fn react(broker: &mut Broker<Switchboard>, source: &Nic, event: Event, status: &Status) {
    tracing::info!("{status}");
    let nics = broker.network.nics.clone();
    let ports = nics.iter().filter(|nic| Arc::ptr_eq(&nic.context, &source.context));
    let numbered = |number| ports.clone().filter(move |nic| nic.port.number == number);
    match event {
        Event::PortUp(port) => {
            for nic in numbered(port) {
                broker.port_is_up(nic.index);
            }
        }
        Event::PortDown(port) => {
            for nic in numbered(port) {
                broker.port_is_down(nic.index, status);
            }
        }
        // An address handle names its GID by an index.
        Event::GidsChanged => broker.network.addresses = Default::default(),
        Event::DeviceLost => {
            for nic in ports {
                broker.network.lost[usize::from(nic.index)] = true;
                broker.port_is_down(nic.index, status);
                broker.lose(|connection| connection.pair.local.nic == nic.index, status, false);
            }
        }
        Event::CompletionQueueLost(queue) => {
            broker.lose(
                |end| end.landing.completions.handle.get() as usize == queue,
                status,
                false,
            );
        }
        Event::PairLost(pair) | Event::PairMisused(pair) => {
            let is_fatal = matches!(event, Event::PairMisused(_));
            broker.lose(|end| end.pair.handle.get() as usize == pair, status, is_fatal);
        }
    }
}
