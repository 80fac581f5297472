//! What a lane does to verbs while it fails or moves.

use super::connection::{Connection, READ_BACK};
use super::region::Region;
use super::request::{Staged, Tag, unregistered};
use super::warden::Warden;
use crate::error::{CompletionError, Outcome, Route, Status, store_error};
use crate::failover::{Cause, Detour, LaneKey, Path, Wire};
use crate::transport::{Place, Work};
use std::sync::Arc;

/// A lane's connection, and who is at its ends.
pub struct Link {
    pub connection: Arc<Connection>,
    pub key: LaneKey,
    pub context: usize,
    /// For a flush lane, this rank.
    pub peer: usize,
    pub home: Path,
}

impl Link {
    pub fn path(&self) -> Path {
        Path { local: self.connection.pair.local.nic, remote: self.connection.pair.remote().nic }
    }
}

pub struct VerbsWire<'a> {
    pub link: &'a mut Link,
    /// The lane's place in its transport.
    pub index: usize,
    pub regions: &'a [Option<Arc<Region>>],
    pub warden: &'a Warden,
}

impl VerbsWire<'_> {
    fn stage(&self, sequence: u32, work: Work) -> Result<Staged, Status> {
        let to = (&*self.link.connection, self.link.peer);
        let tag = Tag::new(self.index, sequence);
        Staged::new(self.regions, to, tag, work).ok_or_else(unregistered)
    }
}

impl Wire for VerbsWire<'_> {
    type Connection = Arc<Connection>;

    fn post(&mut self, sequence: u32, work: Work) -> Result<(), Status> {
        self.stage(sequence, work)?.post_alone(&self.link.connection)
    }

    fn read_word(&mut self, from: Place) -> Result<(), Status> {
        let mut read = self.stage(0, Work::FlushRead { from })?;
        (read.piece.addr, read.piece.length) = (read.piece.addr + READ_BACK, 8);
        read.post_alone(&self.link.connection)
    }

    fn word(&self) -> u64 {
        let word = self.link.connection.landing.sink.address() + READ_BACK;
        // SAFETY: an aligned word of the sink, which the NIC has finished writing.
        unsafe { (word as *const u64).read_volatile() }
    }

    fn stop(&mut self) {
        // It fails only on a device that has stopped by itself.
        if let Err(error) = self.link.connection.pair.stop() {
            tracing::info!("{error}");
        }
    }

    fn ask_to_move(&mut self, shun: bool) {
        self.warden.move_lane(self.link.key, shun);
    }

    fn adopt(&mut self, connection: Arc<Connection>) {
        self.link.connection = connection;
    }

    fn moved(&mut self, cause: Option<&Cause>) {
        let &Link { key, context, peer, home, .. } = &*self.link;
        let route = self.route();
        let options = &self.warden.options;
        let is_home = self.link.path() == home;
        let rank = options.rank;
        let warn = options.warn;
        let lane = format!("rank {rank}'s lane to rank {peer} for context {context}");
        match cause {
            Some(Cause { route: old, status, .. }) => {
                warn(format_args!("{lane} has failed over from {old} to {route}: {status}"));
            }
            None if is_home => warn(format_args!("{lane} has returned to {route}")),
            None => warn(format_args!("{lane} could not return, and uses {route}")),
        }
        if let Some(Cause { work: Some(work), status, vendor_error, route, .. }) = cause.cloned() {
            let (kind, bytes) = work.kind_and_bytes();
            let bytes = bytes.into();
            let error = CompletionError { rank, peer, kind, bytes, status, vendor_error, route };
            store_error(options.health.communicator, &error, 0, Outcome::Survived);
        }
        let detour = (!is_home).then_some(Detour { context, peer, route });
        self.warden.tally().note_move(key, cause.is_some(), detour);
    }

    fn route(&self) -> Route {
        self.link.connection.route()
    }
}
