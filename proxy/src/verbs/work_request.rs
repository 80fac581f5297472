//! Turns the engine's [`Work`] into verbs work requests, and posts them.
//!
//! | `Work` | Opcode |
//! |---|---|
//! | `Write`, `Packets` | `IBV_WR_RDMA_WRITE` |
//! | `Value` | `IBV_WR_RDMA_WRITE`, inline |
//! | `Read` | `IBV_WR_RDMA_READ` |
//! | `FlushRead` | `IBV_WR_RDMA_READ` of one byte, fenced |
//! | `Add` | `IBV_WR_ATOMIC_FETCH_AND_ADD` |

use super::connection::Connection;
use super::queue_pair::INLINE_BYTES;
use super::region::Region;
use super::sys;
use crate::error::Status;
use crate::transport::{Offsets, Place, Work};
use std::ptr;
use std::sync::Arc;

/// The `wr_id` of a work request: its lane's index, and its sequence number on that lane.
#[derive(Clone, Copy)]
pub struct WrId(pub u64);

impl WrId {
    #[inline(always)]
    pub fn new(lane: usize, sequence: u32) -> Self {
        Self((lane as u64) << 32 | u64::from(sequence))
    }

    #[inline(always)]
    pub fn lane(self) -> usize {
        (self.0 >> 32) as usize
    }

    #[inline(always)]
    pub fn sequence(self) -> u32 {
        self.0 as u32
    }
}

/// The status of a request whose memory has no key for this connection.
#[cold]
pub fn unregistered() -> Status {
    Status::Local("its memory is not registered".into())
}

/// An `ibv_send_wr` together with the scatter/gather entry and the inline data that it points to.
#[derive(Clone, Copy, Default)]
pub struct WorkRequest {
    pub wr: sys::ibv_send_wr,
    pub sge: sys::ibv_sge,
    /// The payload of an inline request.
    value: u64,
}

impl WorkRequest {
    /// Builds the request that carries out `work` with `peer`. Returns `None` if the memory at
    /// either end is not registered.
    #[inline(always)]
    pub fn new(
        regions: &[Option<Arc<Region>>],
        connection: &Connection,
        peer: usize,
        wr_id: WrId,
        work: Work,
    ) -> Option<Self> {
        let Connection { pair, resources } = connection;
        let region = |place: Place| regions.get(place.slot as usize)?.as_deref();
        // The remote address and rkey of a place. Signals and flush reads must not pass earlier
        // writes on PCIe, so they use the key without relaxed ordering.
        let remote = |place: Place| {
            let key = region(place)?.ranks.get(peer)?;
            let is_strict = matches!(work, Work::Add { .. } | Work::FlushRead { .. });
            let keys = if is_strict { &key.strict_keys } else { &key.data_keys };
            let rkey = *keys.get(usize::from(pair.remote().nic))?;
            Some((key.address.wrapping_add(place.offset), rkey))
        };
        let local = |place: Place, length| {
            let memory = region(place)?.local.as_deref()?;
            let lkey = memory.local_key(pair.local.nic.into())?;
            Some(sys::ibv_sge { addr: memory.address() + place.offset, length, lkey })
        };
        // The local buffer for results that nobody reads.
        let scratch = |length| {
            let lkey = resources.scratch.local_key(0)?;
            Some(sys::ibv_sge { addr: resources.scratch.address(), length, lkey })
        };

        let mut built = Self::default();
        let (opcode, flags, sge, (remote_addr, rkey)) = match work {
            Work::Write { from, to, len } | Work::Packets { from, to, len } => {
                (sys::IBV_WR_RDMA_WRITE, 0, local(from, len)?, remote(to)?)
            }
            Work::Read { from, to, len } => {
                (sys::IBV_WR_RDMA_READ, 0, local(to, len)?, remote(from)?)
            }
            // Under adaptive routing, only a fence keeps a read behind the earlier writes.
            Work::FlushRead { from } => {
                (sys::IBV_WR_RDMA_READ, sys::IBV_SEND_FENCE, scratch(1)?, remote(from)?)
            }
            Work::Value { value, to, len, .. } => {
                built.value = value;
                let sge = scratch(len.min(INLINE_BYTES))?;
                (sys::IBV_WR_RDMA_WRITE, sys::IBV_SEND_INLINE, sge, remote(to)?)
            }
            // A responder may execute an atomic before an earlier read, unless the requester fences
            // it.
            Work::Add { to, after_reads, .. } => {
                let fence = if after_reads { sys::IBV_SEND_FENCE } else { 0 };
                (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, fence, scratch(8)?, remote(to)?)
            }
        };
        built.sge = sge;
        let wr = &mut built.wr;
        wr.wr_id = wr_id.0;
        wr.opcode = opcode;
        wr.send_flags = flags;
        wr.num_sge = 1;
        if let Work::Add { amount, .. } = work {
            wr.wr.atomic = sys::AtomicTarget { remote_addr, compare_add: amount, swap: 0, rkey };
        } else {
            wr.wr.rdma = sys::RdmaTarget { remote_addr, rkey };
        }
        Some(built)
    }

    /// Returns a copy of this write or read, which was built for the offsets `old`, for `new`.
    #[inline(always)]
    pub fn moved(mut self, wr_id: WrId, old: Offsets, new: Offsets) -> Self {
        self.wr.wr_id = wr_id.0;
        if self.wr.send_flags & sys::IBV_SEND_INLINE != 0 {
            self.value = new.local;
        } else {
            self.sge.addr = self.sge.addr.wrapping_sub(old.local).wrapping_add(new.local);
        }
        // SAFETY: both variants that `new` writes start with the remote address.
        let remote = unsafe { &mut self.wr.wr.rdma.remote_addr };
        *remote = remote.wrapping_sub(old.remote).wrapping_add(new.remote);
        self
    }

    /// Points a request at its own `sge` and `value`, and appends it to `previous` unless that is
    /// null.
    ///
    /// # Safety
    /// Both pointers are valid, and the requests are reached only through raw pointers until they
    /// have been posted.
    #[inline(always)]
    pub unsafe fn link(this: *mut Self, previous: *mut Self) {
        // SAFETY: the caller's contract.
        unsafe {
            (*this).wr.sg_list = &raw mut (*this).sge;
            if (*this).wr.send_flags & sys::IBV_SEND_INLINE != 0 {
                (*this).sge.addr = &raw const (*this).value as u64;
            }
            if !previous.is_null() {
                (*previous).wr.next = &raw mut (*this).wr;
            }
        }
    }

    /// Posts a chain, with its last request signaled. An error names the request that was refused.
    ///
    /// # Safety
    /// `link` has made a chain from `first` to `last`.
    #[inline]
    pub unsafe fn post(
        connection: &Connection,
        first: *mut Self,
        last: *mut Self,
    ) -> Result<(), (WrId, Status)> {
        // SAFETY: the caller's contract, and a refused request is one of the chain.
        unsafe {
            let last = &raw mut (*last).wr;
            (*last).send_flags |= sys::IBV_SEND_SIGNALED;
            connection.pair.post(&raw mut (*first).wr).map_err(|(refused, why)| {
                let refused = if refused.is_null() { last } else { refused };
                let wr_id = WrId((*refused).wr_id);
                (wr_id, Status::Local(format!("ibv_post_send: {why}")))
            })
        }
    }

    /// Posts this request by itself, signaled.
    pub fn post_alone(mut self, connection: &Connection) -> Result<(), Status> {
        let this = &raw mut self;
        // SAFETY: a chain of one, which stays in place.
        unsafe {
            Self::link(this, ptr::null_mut());
            Self::post(connection, this, this).map_err(|(_, status)| status)
        }
    }
}
