//! Ranks keep watch over each other on sockets of their own, apart from any data path.
//!
//! A rank's few neighbours notice when its sockets close or fall silent, and all news is flooded, so
//! that it reaches ranks that were only waiting. Silence counts only once no route to a rank is left.

mod ballot;
mod fence;
mod herald;
mod inbox;
mod late_links;
mod limits;
mod links;
mod neighbour;
mod news;
mod post;
mod quorum;
mod reach;
mod roll;
mod sockets;

pub use herald::Herald;
pub use limits::SilenceLimits;
pub use news::News;
pub use quorum::Quorum;
pub use roll::Survivors;

use crate::bootstrap::Rendezvous;
use crate::failure::calls::CallLog;
use crate::monitor::Monitor;
use gin_base::error::Result;
use gin_base::job::ProcessId;
use gin_proxy::{Failure, FailureKind, SetupError};
use herald::Lookout;
use inbox::Inbox;
use links::Links;
use post::Post;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// What gives a rank's herald its turns. When it is dropped, that says goodbye.
pub trait Courier: Send + Sync {
    /// Returns once the herald has looked around, and has told `news`.
    fn order(&self, news: Option<News>);
}

pub struct Watch {
    inbox: Arc<Inbox>,
    lookout: Arc<OnceLock<Lookout>>,
    courier: Box<dyn Courier>,
}

/// How the ranks reach each other.
pub struct Settings<'a> {
    pub rank: usize,
    pub world: usize,
    /// The same on all ranks of this communicator, and on no others.
    pub identity: &'a str,
    /// Nothing if all ranks are threads of this process, which then need no sockets.
    pub address: Result<Option<IpAddr>>,
    pub timeout: Duration,
    pub limits: SilenceLimits,
    pub hosts: Vec<String>,
    /// By rank, whether it is on another host.
    pub is_remote: Vec<bool>,
    /// The names and addresses of two interfaces that each get connections of their own, or none.
    pub spare_interfaces: Vec<(String, IpAddr)>,
}

impl Watch {
    /// Collective.
    pub fn start(
        rendezvous: &mut Rendezvous,
        settings: Settings,
        monitor: &Monitor,
    ) -> Result<Self> {
        let herald = Herald::new(settings.rank, settings.world, monitor.0.clone());
        let links = Links::connect(rendezvous, settings, &herald.inbox)?;
        let inbox = herald.inbox.clone();
        let lookout = herald.lookout.clone();
        Ok(Self { inbox, lookout, courier: Box::new(Post::open(herald, links)?) })
    }

    /// A watch with no thread or sockets of its own.
    pub fn carried_by(herald: &Herald, courier: Box<dyn Courier>) -> Self {
        Self { inbox: herald.inbox.clone(), lookout: herald.lookout.clone(), courier }
    }

    /// Has the watch ask `lookout` now and then, so that peers hear of a fault before the host does.
    pub fn look_out_with(&self, lookout: Lookout) {
        self.lookout.get_or_init(|| lookout);
    }

    /// The log of collective calls that the watch reviews.
    pub(crate) fn calls(&self) -> &Arc<CallLog> {
        &self.inbox.calls
    }

    /// Runs `hook` on a thread of its own whenever a peer's failure becomes known.
    pub fn on_failure(&self, hook: Arc<dyn Fn() + Send + Sync>) {
        self.inbox.hook.get_or_init(|| hook);
    }

    /// Names the other processes that map this rank's windows, by rank. One that is given up as frozen
    /// is killed before its failure is made known here.
    pub fn fence(&self, mappers: BTreeMap<usize, ProcessId>) {
        self.inbox.mappers.get_or_init(|| mappers);
    }

    /// Ends the set-up of the other ranks, which may be waiting for this one to connect to them.
    pub fn abort_set_up(&self, error: &SetupError) {
        if self.inbox.health.first_error().is_none() {
            let rank = self.inbox.rank;
            let text = format!("rank {rank} failed: {error}");
            self.tell(Failure::of(rank, FailureKind::Aborted, text));
        }
    }

    /// Tells every rank of this one's failure.
    pub fn tell(&self, failure: Failure) {
        self.send(News::Failure(failure));
    }

    /// Tells every rank that this one will come to no more collective calls on the host.
    pub fn withdraw(&self) {
        self.send(News::Withdrawn { rank: self.inbox.rank });
    }

    /// After a request has failed, takes in the news that has arrived. A peer that gives up says why
    /// before it closes its connections, but the proxy may have been quicker than the watch.
    pub fn catch_up(&self) {
        if self.inbox.health.failures().iter().any(|it| it.kind == FailureKind::Unreachable) {
            self.courier.order(None);
        }
    }

    fn send(&self, news: News) {
        self.courier.order(Some(news));
    }
}
