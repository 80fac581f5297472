//! Unreliable datagrams (UD) on one NIC. The ranks' failover threads talk by them, because there is
//! no connection that could break.

use super::address_handles::AddressHandle;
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

/// The buffer is divided into slots. The first `RECEIVES` slots receive, and the other `SENDS`
/// send.
const RECEIVES: u32 = 128;
const SENDS: u32 = 64;
/// The space for the global route header, which precedes each received datagram.
const HEADER: usize = 40;
const SLOT: usize = 192;
/// The longest payload.
pub const MAX_BYTES: usize = SLOT - HEADER;

/// A UD queue pair with its buffers, used like a non-blocking UDP socket.
pub struct DatagramSocket {
    /// This and the next five fields are in drop order: each comes before what it uses.
    pair: QueuePair,
    completions: CompletionQueue,
    channel: Handle<sys::ibv_comp_channel>,
    registered: RegisteredMemory,
    memory: Arc<Allocation>,
    nic: Arc<Nic>,
    /// The send slots that are free.
    free: Vec<u32>,
    /// For each send slot in use, the address handle that must live until the send completes.
    in_use: Vec<Option<Arc<AddressHandle>>>,
    /// The payloads that `receive` has yet to return.
    arrived: Vec<Vec<u8>>,
}

impl DatagramSocket {
    pub fn new(nic: &Arc<Nic>) -> Result<Self, SetupError> {
        let slots = RECEIVES + SENDS;
        let memory = Arc::new(Allocation::private(u64::from(slots) * SLOT as u64)?);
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
        let mut this = Self {
            pair,
            completions,
            channel,
            registered,
            memory,
            nic: nic.clone(),
            free: Vec::new(),
            in_use: Vec::new(),
            arrived: Vec::new(),
        };
        rustix::io::ioctl_fionbio(this.descriptor(), true)
            .map_err(SetupError::during("preparing a completion channel"))?;
        this.restart()?;
        Ok(this)
    }

    pub fn endpoint(&self) -> Endpoint {
        self.pair.local
    }

    /// The file descriptor that becomes readable when `receive` may have something.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: a live channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }

    /// Resets the queue pair and posts all receives. It keeps the number by which the peers know
    /// it.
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
        let mut request = sys::ibv_recv_wr {
            wr_id: slot.into(),
            next: ptr::null_mut(),
            sg_list: &mut sge,
            num_sge: 1,
        };
        // SAFETY: a live queue pair, and a slot that outlives it.
        let code =
            unsafe { (self.nic.provider().post_recv)(pair, &mut request, &mut ptr::null_mut()) };
        check(code, "ibv_post_recv")
    }

    /// Consumes the channel's events, and asks for one at the next completion.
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

    /// Sends a datagram, or drops it if it cannot be sent now, as the network might.
    pub fn send(&mut self, address: &Arc<AddressHandle>, to: &Endpoint, bytes: &[u8]) {
        if self.free.is_empty() {
            self.collect();
        }
        if bytes.len() > MAX_BYTES {
            return;
        }
        let Some(slot) = self.free.pop() else { return };
        self.memory.write_host(offset(slot), bytes);
        let mut sge = self.sge(slot, bytes.len());
        let mut request = sys::ibv_send_wr::default();
        request.wr_id = slot.into();
        request.sg_list = &mut sge;
        request.num_sge = 1;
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

    /// Returns the payloads that have arrived since the last call.
    pub fn receive(&mut self) -> Vec<Vec<u8>> {
        self.arm();
        self.collect();
        std::mem::take(&mut self.arrived)
    }

    /// Handles at most one queue's worth of completions. Any later one comes after `arm`, and so
    /// wakes the reader.
    fn collect(&mut self) {
        let mut buffer = [sys::ibv_wc::default(); (RECEIVES + SENDS) as usize];
        let batch = self.completions.poll(&mut buffer);
        // One datagram that cannot be sent stops the whole queue pair.
        let mut is_healthy = batch.iter().all(|done| done.status == sys::IBV_WC_SUCCESS);
        for done in batch.iter().filter(|done| done.status == sys::IBV_WC_SUCCESS) {
            let slot = done.wr_id as u32;
            if slot < RECEIVES {
                let mut bytes = vec![0; (done.byte_len as usize).clamp(HEADER, SLOT) - HEADER];
                self.memory.read_host(offset(slot) + HEADER as u64, &mut bytes);
                self.arrived.push(bytes);
                is_healthy = is_healthy && self.post_receive(slot).is_ok();
            } else if let Some(address) = self.in_use.get_mut((slot - RECEIVES) as usize)
                && address.take().is_some()
            {
                self.free.push(slot);
            }
        }
        if !is_healthy && let Err(error) = self.restart() {
            tracing::info!("{} takes no more part in failover: {error}", self.nic);
        }
    }
}

fn offset(slot: u32) -> u64 {
    u64::from(slot) * SLOT as u64
}
