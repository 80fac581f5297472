//! Flush reads through the NICs that a channel's lanes have moved to.
//!
//! A read pushes out only the writes of the NIC that serves it. So while lanes get data through other
//! NICs than that of their flush lane, its read waits for one that loops back through each of those.

use super::connection::{CompletionResources, Connection};
use super::nic::Nic;
use super::options::Options;
use super::region::Region;
use super::sys;
use super::work_request::{WorkRequest, WrId, unregistered};
use crate::error::Status;
use crate::transport::{RequestId, Work};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After a failed read. Either the lanes leave that NIC too, or the engine finds the flush stalled.
const RETRY: Duration = Duration::from_millis(100);

struct Loopback {
    nic: Arc<Nic>,
    /// Made when it is first needed.
    connection: Option<Arc<Connection>>,
    read: Read,
}

enum Read {
    Done,
    Due(Instant),
    Posted,
}

/// One channel's.
#[derive(Default)]
pub struct LoopbackReads {
    loopbacks: Vec<Loopback>,
    /// The flush lane's request, of which there is one at a time.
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

    /// From now on, reads go through exactly these NICs.
    pub fn set_nics<'a>(&mut self, nics: impl Iterator<Item = &'a Arc<Nic>>) {
        let mut old = std::mem::take(&mut self.loopbacks);
        for nic in nics {
            let is_its = |loopback: &Loopback| loopback.nic.index == nic.index;
            if !self.loopbacks.iter().any(is_its) {
                let kept = old.iter().position(is_its).map(|position| old.swap_remove(position));
                let new = || Loopback { nic: nic.clone(), connection: None, read: Read::Done };
                self.loopbacks.push(kept.unwrap_or_else(new));
            }
        }
    }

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
                (loopback.connection, loopback.read) = (None, Read::Due(Instant::now() + RETRY));
            }
        }
        let are_done = self.loopbacks.iter().all(|loopback| matches!(loopback.read, Read::Done));
        self.held.take_if(|_| are_done)
    }
}

impl Loopback {
    fn advance(
        &mut self,
        regions: &[Option<Arc<Region>>],
        options: &Options,
        work: Work,
    ) -> Result<(), Status> {
        match (&self.read, &self.connection) {
            (Read::Due(from), _) if Instant::now() < *from => {}
            (Read::Due(_), None) => {
                let connect = |resources| {
                    let connection = Connection::new(&resources, 1)?;
                    connection.pair.connect(&self.nic, connection.pair.local, options, 1)?;
                    Ok(connection)
                };
                let connected = CompletionResources::new(&self.nic, 1).and_then(connect);
                self.connection = Some(connected.map_err(|why| Status::Local(why.0))?);
            }
            (Read::Due(_), Some(connection)) => {
                let read = WorkRequest::new(regions, (connection, options.rank), WrId(0), work);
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
