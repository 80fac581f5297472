//! The failure detector's thread, which moves gossip between the links and the failure handler.

use crate::failure::gossip::{Gossip, GossipChannel};
use crate::failure::handler::FailureHandler;
use gin_base::Result;
use gin_proxy::SetupError;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How soon an abort, a kernel's fault or a lost transfer is noticed: 25 ms.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 25_000_000 };
/// The longest that a flush waits for the thread.
const FLUSH_LIMIT: Duration = Duration::from_millis(500);

/// One rank's connections to the others.
pub trait Links: Send {
    /// Sends this rank's gossip to all other ranks.
    fn broadcast(&mut self, gossip: &Gossip);

    /// What to poll, so as to call `progress` as soon as something arrives.
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        Vec::new()
    }

    /// Gives the handler what has arrived or happened, and sends what is due.
    fn progress(&mut self, _now: Instant) {}

    /// Returns once the other ranks have this one's last gossip, or cannot get it.
    fn close(&mut self) {}
}

/// What the host asks of the thread.
pub(super) enum Request {
    /// The thread drops the sender once it has gone through its loop.
    Flush(#[expect(dead_code)] Sender<()>),
    Stop,
}

/// The host's handle to the thread.
pub struct DetectorThread {
    requests: Sender<Request>,
    /// An eventfd that ends the thread's poll.
    wakeup: Arc<OwnedFd>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl DetectorThread {
    pub fn spawn(handler: Arc<FailureHandler>, mut links: Box<dyn Links>) -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let wakeup = Arc::new(eventfd(0, flags).map_err(SetupError::during("eventfd"))?);
        let (requests, receiver) = mpsc::channel();
        let threads_wakeup = wakeup.clone();
        let thread = thread::Builder::new()
            .name(format!("gin-detect-{}", handler.rank()))
            .spawn(move || run(&handler, &mut *links, &threads_wakeup, &receiver))
            .map_err(SetupError::during("starting the failure detector's thread"))?;
        Ok(Self { requests, wakeup, thread: Mutex::new(Some(thread)) })
    }

    fn request(&self, request: Request) {
        // If the thread has ended, nothing is left to do. If the write fails, the next tick will do.
        let _ = self.requests.send(request);
        let _ = rustix::io::write(&*self.wakeup, &1u64.to_ne_bytes());
    }
}

impl GossipChannel for DetectorThread {
    fn flush(&self) {
        let (sender, done) = mpsc::channel();
        self.request(Request::Flush(sender));
        let _ = done.recv_timeout(FLUSH_LIMIT);
    }

    fn close(&self) {
        self.request(Request::Stop);
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(thread) = thread {
            let _ = thread.join(); // A panic has been printed.
        }
    }
}

pub(super) fn run(
    handler: &FailureHandler,
    links: &mut dyn Links,
    wakeup: &OwnedFd,
    requests: &Receiver<Request>,
) {
    loop {
        let mut fds = links.poll_fds();
        fds.push(PollFd::new(wakeup, PollFlags::IN));
        // Whatever ends the poll, everything is tried.
        let _ = poll(&mut fds, Some(&TICK));
        let _ = rustix::io::read(wakeup, &mut [0; 8]);

        // Only the requests that came before this pass are answered by it.
        let served: Vec<_> = requests.try_iter().collect();
        links.progress(Instant::now());
        handler.poll(&mut |gossip| links.broadcast(gossip));
        if served.iter().any(|request| matches!(request, Request::Stop)) {
            links.broadcast(&handler.goodbye());
            links.close();
            return;
        }
    }
}
