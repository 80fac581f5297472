//! The watch's thread, which carries its herald's news over the links.

use super::Courier;
use super::herald::Herald;
use super::links::Links;
use super::news::News;
use gin_base::error::Result;
use gin_proxy::SetupError;
use rustix::event::{EventfdFlags, eventfd};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// How soon an abort, a kernel's fault or a lost transfer is noticed.
const TICK: Duration = Duration::from_millis(25);
/// How long a rank that has news waits for it to be on its way, since it may be about to exit.
const SEND_LIMIT: Duration = Duration::from_millis(500);

/// News to send, if any, and a channel that closes once that and a whole turn are done.
type Order = (Option<News>, Sender<()>);

pub struct Post {
    orders: Option<Sender<Order>>,
    doorbell: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Post {
    pub fn open(herald: Herald, links: Links) -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let doorbell = Arc::new(eventfd(0, flags).map_err(SetupError::during("eventfd"))?);
        let (orders, ordered) = mpsc::channel();
        let rung = doorbell.clone();
        let thread = thread::Builder::new()
            .name(format!("gin-watch-{}", herald.inbox.rank))
            .spawn(move || run(herald, links, &rung, &ordered));
        let thread = Some(thread.map_err(SetupError::during("starting the watch's thread"))?);
        Ok(Self { orders: Some(orders), doorbell, thread })
    }

    fn ring(&self) {
        let _ = rustix::io::write(&*self.doorbell, &1u64.to_ne_bytes()); // If it fails, the next tick will do.
    }
}

impl Courier for Post {
    fn order(&self, news: Option<News>) {
        let (doing, done) = mpsc::channel();
        self.orders.iter().for_each(|orders| _ = orders.send((news.clone(), doing.clone())));
        drop(doing);
        self.ring();
        let _ = done.recv_timeout(SEND_LIMIT);
    }
}

impl Drop for Post {
    /// The thread says goodbye before it ends.
    fn drop(&mut self) {
        self.orders = None;
        self.ring();
        self.thread.take().into_iter().for_each(|thread| _ = thread.join());
    }
}

pub(super) fn run(
    mut herald: Herald,
    mut links: Links,
    doorbell: &OwnedFd,
    orders: &Receiver<Order>,
) {
    let rank = herald.inbox.rank;
    loop {
        links.wait(doorbell, TICK);
        let _ = rustix::io::read(doorbell, &mut [0; 8]);
        let mut taken = Vec::new();
        let is_last = loop {
            match orders.try_recv() {
                Ok(order) => taken.push(order),
                Err(why) => break why == TryRecvError::Disconnected,
            }
        };
        links.take_turn(&herald.inbox);
        let flood = &mut |news: &News| links.flood(rank, news);
        herald.look_around(flood);
        for (news, _done) in taken {
            if let Some(news) = news {
                herald.tell(news, flood);
            }
        }
        if is_last {
            flood(&herald.goodbye());
            return links.close();
        }
    }
}
