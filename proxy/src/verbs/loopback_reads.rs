//! Flushes gets through the NICs that a channel's lanes have failed over to.
//!
//! A flush read pushes out only the PCIe writes of the NIC that serves it. While some lanes receive
//! data through another NIC than the flush lane's, the flush lane's read is therefore held back
//! until a loopback read through each of those NICs is done.

use super::connection::{CompletionResources, Connection};
use super::nic::Nic;
use super::options::Options;
use super::region::Region;
use super::sys;
use super::work_request::{WorkRequest, WrId, unregistered};
use crate::error::{SetupError, Status};
use crate::transport::{RequestId, Work};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The pause after a failed read. Retries end when the lanes leave that NIC too, or when the engine
/// finds that the flush has stalled.
const RETRY: Duration = Duration::from_millis(100);

/// A connection from one NIC to itself, and the state of its read.
struct Loopback {
    nic: Arc<Nic>,
    /// Created when it is first needed.
    connection: Option<Arc<Connection>>,
    read: Read,
}

/// How far a loopback's read has come.
enum Read {
    Done,
    /// To be posted at this time or later.
    Due(Instant),
    Posted,
}

/// One channel's loopback connections, and the flush read that waits for them.
#[derive(Default)]
pub struct LoopbackReads {
    loopbacks: Vec<Loopback>,
    /// The flush lane's request. That lane has only one at a time.
    held: Option<(RequestId, Work)>,
}

impl LoopbackReads {
    /// Whether the flush lane's requests must go through `hold`.
    #[inline]
    pub fn are_needed(&self) -> bool {
        !self.loopbacks.is_empty()
    }

    pub fn is_holding(&self) -> bool {
        self.held.is_some()
    }

    /// Makes later reads go through exactly these NICs. Existing connections are kept.
    pub fn set_nics<'a>(&mut self, nics: impl Iterator<Item = &'a Arc<Nic>>) {
        let mut old = std::mem::take(&mut self.loopbacks);
        for nic in nics {
            let is_on_nic = |loopback: &Loopback| loopback.nic.index == nic.index;
            if self.loopbacks.iter().any(is_on_nic) {
                continue;
            }
            self.loopbacks.push(match old.iter().position(is_on_nic) {
                Some(position) => old.swap_remove(position),
                None => Loopback { nic: nic.clone(), connection: None, read: Read::Done },
            });
        }
    }

    /// Holds the flush lane's request back, and starts a read through each NIC.
    pub fn hold(&mut self, id: RequestId, work: Work) {
        let now = Instant::now();
        for loopback in self.loopbacks.iter_mut() {
            loopback.read = Read::Due(now);
        }
        self.held = Some((id, work));
    }

    /// Returns the held request once every NIC has done its read.
    pub fn poll(
        &mut self,
        regions: &[Option<Arc<Region>>],
        options: &Options,
    ) -> Option<(RequestId, Work)> {
        let (_, work) = self.held?;
        for loopback in &mut self.loopbacks {
            if let Err(why) = loopback.advance(regions, options, work) {
                tracing::info!("a flush read through {} has failed: {why}", loopback.nic);
                loopback.connection = None;
                loopback.read = Read::Due(Instant::now() + RETRY);
            }
        }
        let are_done = self.loopbacks.iter().all(|loopback| matches!(loopback.read, Read::Done));
        self.held.take_if(|_| are_done)
    }
}

impl Loopback {
    fn connect(&self, options: &Options) -> Result<Arc<Connection>, SetupError> {
        let resources = CompletionResources::new(&self.nic, 1)?;
        let connection = Connection::new(&resources, 1)?;
        connection.pair.connect(&self.nic, connection.pair.local, options, 1)?;
        Ok(connection)
    }

    /// Takes the read one step further: connects, posts or polls.
    fn advance(
        &mut self,
        regions: &[Option<Arc<Region>>],
        options: &Options,
        work: Work,
    ) -> Result<(), Status> {
        match (&self.read, &self.connection) {
            (Read::Due(from), _) if Instant::now() < *from => {}
            (Read::Due(_), None) => {
                let connection = self.connect(options).map_err(|why| Status::Local(why.0))?;
                self.connection = Some(connection);
            }
            (Read::Due(_), Some(connection)) => {
                let read = WorkRequest::new(regions, connection, options.rank, WrId(0), work);
                read.ok_or_else(unregistered)?.post_alone(connection)?;
                self.read = Read::Posted;
            }
            (Read::Posted, Some(connection)) => {
                if let [done] = connection.resources.completions.poll(&mut [sys::ibv_wc::default()])
                {
                    if done.status != sys::IBV_WC_SUCCESS {
                        return Err(Status::Verbs(done.status));
                    }
                    self.read = Read::Done;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
