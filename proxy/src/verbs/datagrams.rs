//! Unreliable datagrams on one NIC. With no connection to break, they are what brokers talk by.

use super::completion_queue::CompletionQueue;
use super::handle::{Handle, check};
use super::nic::Nic;
use super::queue_pair::{DATAGRAM_KEY, Endpoint, QueuePair};
use super::region::RegisteredMemory;
use super::sys;
use crate::error::SetupError;
use crate::memory::Allocation;
use crate::transport::Usage;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

/// The first slots receive, and the rest send.
const RECEIVES: u32 = 128;
const SENDS: u32 = 64;
/// A received datagram comes after room for its global route header.
const HEADER: usize = 40;
const SLOT: usize = 192;
pub const MAX_BYTES: usize = SLOT - HEADER;

pub struct DatagramSocket {
    /// Each is dropped before what it uses.
    pair: QueuePair,
    completions: CompletionQueue,
    channel: Handle<sys::ibv_comp_channel>,
    registered: RegisteredMemory,
    memory: Arc<Allocation>,
    nic: Arc<Nic>,
    /// The free slots to send from, and the address that each of the others needs until it is sent.
    free: Vec<u32>,
    in_use: Vec<Option<Arc<AddressHandle>>>,
    arrived: Vec<Vec<u8>>,
}

/// The way from one NIC to another.
pub struct AddressHandle {
    pub handle: Handle<sys::ibv_ah>,
    pub _nic: Arc<Nic>,
}

impl DatagramSocket {
    pub fn new(nic: &Arc<Nic>) -> Result<Self, SetupError> {
        let slots = RECEIVES + SENDS;
        let memory = Arc::new(Allocation::private(u64::from(slots) * SLOT as u64, None)?);
        let registered =
            RegisteredMemory::new(std::slice::from_ref(nic), &memory, Usage::Signals, None)?;
        // SAFETY: an open device, and the verbs are counterparts.
        let channel = unsafe {
            let channel = (nic.library.ibv_create_comp_channel)(nic.context.get());
            Handle::new(channel, nic.library.ibv_destroy_comp_channel)
        };
        let channel = channel.map_err(SetupError::during("ibv_create_comp_channel"))?;
        let completions = CompletionQueue::new(nic, slots, Some(&channel))?;
        let pair = QueuePair::for_datagrams(nic, &completions, SENDS, RECEIVES)?;
        let free = Vec::new();
        let in_use = Vec::new();
        let arrived = Vec::new();
        let nic = nic.clone();
        let mut this =
            Self { pair, completions, channel, registered, memory, nic, free, in_use, arrived };
        rustix::io::ioctl_fionbio(this.descriptor(), true)
            .map_err(SetupError::during("preparing a completion channel"))?;
        this.restart()?;
        Ok(this)
    }

    pub fn endpoint(&self) -> Endpoint {
        self.pair.local
    }

    /// Readable when `receive` may have something.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: a live channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }

    /// Empties the queue pair and makes it ready, under the number that the peers know.
    fn restart(&mut self) -> Result<(), SetupError> {
        self.pair.restart_datagrams(&self.nic)?;
        while !self.completions.poll(&mut [sys::ibv_wc::default(); 32]).is_empty() {}
        self.free = (RECEIVES..RECEIVES + SENDS).collect();
        self.in_use = vec![None; SENDS as usize];
        self.arm();
        for slot in 0..RECEIVES {
            self.post_receive(slot)?;
        }
        Ok(())
    }

    fn sge(&self, slot: u32, len: usize) -> sys::ibv_sge {
        let addr = self.memory.address() + offset(slot);
        let lkey = self.registered.local_key(0);
        sys::ibv_sge { addr, length: len as u32, lkey: lkey.unwrap_or(0) }
    }

    fn post_receive(&self, slot: u32) -> Result<(), SetupError> {
        let mut sge = self.sge(slot, SLOT);
        let pair = self.pair.handle.get();
        let wr_id = slot.into();
        let next = ptr::null_mut();
        let mut request = sys::ibv_recv_wr { wr_id, next, sg_list: &mut sge, num_sge: 1 };
        // SAFETY: a live queue pair, and a slot that outlives it.
        let code =
            unsafe { (self.nic.provider().post_recv)(pair, &mut request, &mut ptr::null_mut()) };
        check(code, "ibv_post_recv")
    }

    /// Has the next completion make the descriptor readable.
    fn arm(&self) {
        let mut queue = self.completions.handle.get();
        let mut context = ptr::null_mut();
        // SAFETY: a live channel, whose only queue is live too. Each event is acknowledged.
        unsafe {
            while (self.nic.library.ibv_get_cq_event)(self.channel.get(), &mut queue, &mut context)
                == 0
            {
                (self.nic.library.ibv_ack_cq_events)(queue, 1);
            }
            (self.nic.provider().req_notify_cq)(queue, 0);
        }
    }

    /// Drops the datagram if it cannot go just now, as the network might.
    pub fn send(&mut self, address: &Arc<AddressHandle>, to: &Endpoint, bytes: &[u8]) {
        if self.free.is_empty() {
            self.collect();
        }
        let Some(slot) = self.free.pop_if(|_| bytes.len() <= MAX_BYTES) else { return };
        self.memory.write_host(offset(slot), bytes);
        let mut sge = self.sge(slot, bytes.len());
        let mut request = sys::ibv_send_wr::default();
        (request.wr_id, request.sg_list, request.num_sge) = (slot.into(), &mut sge, 1);
        request.opcode = sys::IBV_WR_SEND;
        request.send_flags = sys::IBV_SEND_SIGNALED;
        request.wr.ud = sys::DatagramTarget {
            ah: address.handle.get(),
            remote_qpn: to.number,
            remote_qkey: DATAGRAM_KEY,
        };
        // SAFETY: one valid request, whose slot and address are kept until it completes.
        match unsafe { self.pair.post(&mut request) } {
            Ok(()) => self.in_use[(slot - RECEIVES) as usize] = Some(address.clone()),
            Err(_) => self.free.push(slot),
        }
    }

    pub fn receive(&mut self) -> Vec<Vec<u8>> {
        self.arm();
        self.collect();
        std::mem::take(&mut self.arrived)
    }

    /// Takes at most one queue's worth. Whatever comes later follows `arm`, and so wakes the reader.
    fn collect(&mut self) {
        let mut room = [sys::ibv_wc::default(); (RECEIVES + SENDS) as usize];
        let batch = self.completions.poll(&mut room);
        // One datagram that cannot be sent stops the whole queue pair.
        let mut is_sound = batch.iter().all(|done| done.status == sys::IBV_WC_SUCCESS);
        for done in batch.iter().filter(|done| done.status == sys::IBV_WC_SUCCESS) {
            let slot = done.wr_id as u32;
            if slot < RECEIVES {
                let mut bytes = vec![0; (done.byte_len as usize).clamp(HEADER, SLOT) - HEADER];
                self.memory.read_host(offset(slot) + HEADER as u64, &mut bytes);
                self.arrived.push(bytes);
                is_sound = is_sound && self.post_receive(slot).is_ok();
            } else if let Some(address) = self.in_use.get_mut((slot - RECEIVES) as usize) {
                self.free.extend(address.take().map(|_| slot));
            }
        }
        if !is_sound && let Err(error) = self.restart() {
            tracing::info!("{} takes no more part in failover: {error}", self.nic);
        }
    }
}

fn offset(slot: u32) -> u64 {
    u64::from(slot) * SLOT as u64
}
