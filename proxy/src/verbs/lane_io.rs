//! Gives a lane's failover state its [`LaneIo`]: the verbs calls that it makes while it fails or
//! moves.

use super::connection::{Connection, READ_BACK};
use super::failover_thread::FailoverThread;
use super::region::Region;
use super::work_request::{WorkRequest, WrId, unregistered};
use crate::error::{CompletionError, Outcome, Route, Status, store_error};
use crate::failover::{Detour, LaneIo, LaneKey, LossCause, Path};
use crate::transport::{Place, Work};
use std::sync::Arc;

/// A lane's current connection, and who is at its ends.
pub struct LaneConnection {
    pub connection: Arc<Connection>,
    pub key: LaneKey,
    pub context: usize,
    /// For a flush lane, this is the local rank.
    pub peer: usize,
    /// The pair of NICs that the lane was set up on.
    pub home: Path,
}

impl LaneConnection {
    /// The pair of NICs that the lane uses now.
    pub fn path(&self) -> Path {
        Path { local: self.connection.pair.local.nic, remote: self.connection.pair.remote().nic }
    }
}

/// The parts of a transport that one lane borrows on its slow path.
pub struct VerbsLaneIo<'a> {
    pub link: &'a mut LaneConnection,
    /// The lane's index in its transport.
    pub index: usize,
    pub regions: &'a [Option<Arc<Region>>],
    pub failover_thread: &'a FailoverThread,
}

impl VerbsLaneIo<'_> {
    fn work_request(&self, sequence: u32, work: Work) -> Result<WorkRequest, Status> {
        let LaneConnection { connection, peer, .. } = &*self.link;
        let wr_id = WrId::new(self.index, sequence);
        WorkRequest::new(self.regions, connection, *peer, wr_id, work).ok_or_else(unregistered)
    }
}

impl LaneIo for VerbsLaneIo<'_> {
    type Connection = Arc<Connection>;

    fn post(&mut self, sequence: u32, work: Work) -> Result<(), Status> {
        self.work_request(sequence, work)?.post_alone(&self.link.connection)
    }

    fn read_word(&mut self, from: Place) -> Result<(), Status> {
        let mut read = self.work_request(0, Work::FlushRead { from })?;
        read.sge.addr += READ_BACK;
        read.sge.length = 8;
        read.post_alone(&self.link.connection)
    }

    fn word(&self) -> u64 {
        let word = self.link.connection.resources.scratch.address() + READ_BACK;
        // SAFETY: an aligned word of the scratch buffer, which the NIC has finished writing.
        unsafe { (word as *const u64).read_volatile() }
    }

    fn stop(&mut self) {
        // This fails only on a device that has stopped by itself.
        if let Err(error) = self.link.connection.pair.stop() {
            tracing::info!("{error}");
        }
    }

    fn ask_to_move(&mut self, avoid_path: bool) {
        self.failover_thread.move_lane(self.link.key, avoid_path);
    }

    fn adopt(&mut self, connection: Arc<Connection>) {
        self.link.connection = connection;
    }

    fn moved(&mut self, cause: Option<&LossCause>) {
        let &LaneConnection { key, context, peer, home, .. } = &*self.link;
        let route = self.route();
        let options = &self.failover_thread.options;
        let is_home = self.link.path() == home;
        let rank = options.rank;
        let warn = options.warn;
        let lane = format!("rank {rank}'s lane to rank {peer} for context {context}");
        match cause {
            Some(LossCause { route: old, status, .. }) => {
                warn(format_args!("{lane} has failed over from {old} to {route}: {status}"));
            }
            None if is_home => warn(format_args!("{lane} has returned to {route}")),
            None => warn(format_args!("{lane} could not return, and uses {route}")),
        }
        if let Some(LossCause { work: Some(work), status, vendor_error, route, .. }) =
            cause.cloned()
        {
            let (kind, bytes) = work.kind_and_bytes();
            let bytes = bytes.into();
            let error = CompletionError { rank, peer, kind, bytes, status, vendor_error, route };
            store_error(options.health.communicator, &error, 0, Outcome::Survived);
        }
        let detour = (!is_home).then_some(Detour { context, peer, route });
        self.failover_thread.counters().note_move(key, cause.is_some(), detour);
    }

    fn route(&self) -> Route {
        self.link.connection.route()
    }
}
