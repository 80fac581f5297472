//! The data path of the shm transport.
//!
//! The CPU copies between host windows at once, inside `push`. A copy that involves GPU memory goes
//! to the GPU's inbox, and later requests on its lane complete only after it.

use super::region::Region;
use crate::error::{Route, Status};
use crate::inbox::{CopyQueue, Inbox};
use crate::memory::Memory;
use crate::transport::host_stores::{add, store_packets, store_whole};
use crate::transport::{Batch, Completion, LaneId, Limits, Place, RequestId, Transport, Work};
use gin_device::abi::WindowId;
use std::collections::VecDeque;
use std::sync::Arc;

/// The longest copy by the CPU. It is short, so that one context's bulk data does not hold up
/// another's signal.
const MAX_HOST_MESSAGE: u32 = 16 << 10;
const MAX_GPU_MESSAGE: u32 = 64 << 20;

/// The progress of one lane.
#[derive(Clone, Copy, Default)]
struct LaneState {
    /// The latest request that is done and not yet reported.
    done: Option<RequestId>,
    /// The copy queue's mark at which the lane's GPU copies are done.
    busy_until: u64,
    stopped: bool,
}

/// A range of one rank's copy of a region. It is empty if that is not mapped.
#[derive(Clone, Copy, Default)]
struct Extent {
    address: u64,
    kernel_address: u64,
    len: u64,
    on_gpu: bool,
}

/// A request that completes once the copy queue reaches `mark`.
struct Deferred {
    mark: u64,
    /// The mark of the request's own operation in the copy queue, if it has one.
    own_mark: Option<u64>,
    lane: usize,
    id: RequestId,
    /// The addition to make at that point.
    signal: Option<HostAdd>,
}

/// An addition to an aligned word of host memory.
#[derive(Clone, Copy)]
struct HostAdd {
    slot: u32,
    address: u64,
    amount: u64,
}

/// One proxy thread's shm transport.
pub struct ShmTransport {
    rank: usize,
    world: usize,
    queue_depth: u32,
    /// Dropping it waits for its copies, so it comes before the regions.
    copies: CopyQueue,
    regions: Vec<Option<Region>>,
    /// The regions' addresses by slot and rank, in the form that is quickest to look up.
    extents: Vec<Box<[Extent]>>,
    /// Removed regions that queued copies may still use, each with the mark at which that ends.
    retired: Vec<(u64, Region)>,
    lanes: Vec<LaneState>,
    /// Lanes whose `done` is set.
    to_report: Vec<usize>,
    failures: Vec<Completion>,
    deferred: VecDeque<Deferred>,
}

impl ShmTransport {
    pub(super) fn new(
        rank: usize,
        world: usize,
        channels: usize,
        queue_depth: u32,
        inbox: Option<Arc<Inbox>>,
    ) -> Self {
        Self {
            rank,
            world,
            queue_depth,
            copies: CopyQueue::new(inbox),
            regions: vec![None; WindowId::SLOTS],
            extents: vec![Box::default(); WindowId::SLOTS],
            retired: Vec::new(),
            lanes: vec![LaneState::default(); channels * (world + 1)],
            to_report: Vec::new(),
            failures: Vec::new(),
            deferred: VecDeque::new(),
        }
    }

    /// Whether `poll` has reported all of the lane's requests as done.
    pub(crate) fn is_idle(&self, lane: LaneId) -> bool {
        let lane = &self.lanes[lane.index(self.world)];
        lane.done.is_none() && lane.busy_until <= self.copies.reached() && !lane.stopped
    }

    /// Finds a range in `rank`'s copy of a region.
    #[inline(always)]
    fn resolve(&self, rank: usize, place: Place, len: u32) -> Result<Extent, String> {
        match self.extents.get(place.slot as usize).and_then(|ranks| ranks.get(rank)) {
            Some(copy) if place.offset.saturating_add(len.into()) <= copy.len => Ok(Extent {
                address: copy.address + place.offset,
                kernel_address: copy.kernel_address + place.offset,
                len: len.into(),
                on_gpu: copy.on_gpu,
            }),
            _ => Err("the range is outside the mapped memory".into()),
        }
    }

    /// Carries out the work, or queues it for the GPU. Returns a signal that has to wait for the
    /// lane's GPU copies.
    #[inline(always)]
    fn start(&mut self, lane: usize, peer: usize, work: Work) -> Result<Option<HostAdd>, String> {
        let (to, from) = match work {
            Work::Write { from, to, len } | Work::Packets { from, to, len } => {
                (self.resolve(peer, to, len)?, self.resolve(self.rank, from, len)?)
            }
            Work::Read { from, to, len } => {
                (self.resolve(self.rank, to, len)?, self.resolve(peer, from, len)?)
            }
            Work::Value { value, to, len, .. } => {
                let to = self.resolve(peer, to, len)?;
                let bytes = len.min(8) as usize;
                if to.on_gpu {
                    // SAFETY: `resolve` found the range in a region, and regions outlive their copies.
                    self.lanes[lane].busy_until =
                        unsafe { self.copies.write(to.kernel_address, value, bytes) };
                } else {
                    // SAFETY: `resolve` found the range in mapped host memory.
                    unsafe { store_whole(to.address, value, bytes) };
                }
                return Ok(None);
            }
            Work::Add { to, amount, .. } => {
                let word = self.resolve(peer, to, 8)?;
                if !word.address.is_multiple_of(8) {
                    return Err("the signal is not an aligned word".into());
                } else if word.on_gpu {
                    // SAFETY: `resolve` found the word in a region, and regions outlive their copies.
                    self.lanes[lane].busy_until =
                        unsafe { self.copies.add(word.kernel_address, amount) };
                } else if self.lanes[lane].busy_until > self.copies.reached() {
                    return Ok(Some(HostAdd { slot: to.slot, address: word.address, amount }));
                } else {
                    // SAFETY: an aligned word of mapped host memory.
                    unsafe { add(to.slot, word.address, amount) };
                }
                return Ok(None);
            }
            Work::FlushRead { .. } => return Ok(None),
        };
        let packets = matches!(work, Work::Packets { .. });
        if packets && !(to.address | to.len).is_multiple_of(8) {
            return Err("the packets are not aligned words".into());
        } else if to.on_gpu | from.on_gpu {
            // SAFETY: `resolve` found both ranges in regions, and regions outlive their copies.
            self.lanes[lane].busy_until =
                unsafe { self.copies.copy(to.kernel_address, from.kernel_address, to.len) };
        } else if packets {
            // SAFETY: both ranges are mapped host memory, and the target is whole words.
            unsafe { store_packets(to.address, from.address, to.len) };
        } else {
            // SAFETY: both ranges are mapped host memory, to which no reference exists.
            unsafe { std::ptr::copy(from.address as *const u8, to.address as _, to.len as usize) };
        }
        Ok(None)
    }

    /// Carries out a batch with the CPU, and returns true. Returns false, having done nothing, if any
    /// of it involves the GPU or is out of range.
    #[inline(always)]
    fn copy_batch(&mut self, peer: usize, batch: &Batch) -> bool {
        let mut last_local = 0;
        let mut last_remote = 0;
        for offsets in batch.offsets {
            last_local = last_local.max(offsets.local);
            last_remote = last_remote.max(offsets.remote);
        }
        // The start of a copy that is in host memory, and has `len` bytes at every offset up to `last`.
        let start = |rank, place: Place, last, len| {
            let extent = self.resolve(rank, Place { offset: last, ..place }, len).ok()?;
            (!extent.on_gpu).then_some(extent.address - last)
        };
        let (local, remote, len) = match batch.work {
            Work::Write { from, to, len } => (from, to, len),
            Work::Read { from, to, len } => (to, from, len),
            Work::Value { to, len, .. } => {
                let Some(remote) = start(peer, to, last_remote, len) else { return false };
                for offsets in batch.offsets {
                    // SAFETY: `start` found the range in mapped host memory.
                    unsafe {
                        store_whole(remote + offsets.remote, offsets.local, len.min(8) as usize)
                    };
                }
                return true;
            }
            _ => return false,
        };
        let Some(local) = start(self.rank, local, last_local, len) else { return false };
        let Some(remote) = start(peer, remote, last_remote, len) else { return false };
        let is_read = matches!(batch.work, Work::Read { .. });
        for offsets in batch.offsets {
            let local = local + offsets.local;
            let remote = remote + offsets.remote;
            let (from, to) = if is_read { (remote, local) } else { (local, remote) };
            // SAFETY: both ranges are mapped host memory, to which no reference exists.
            unsafe { std::ptr::copy(from as *const u8, to as _, len as usize) };
        }
        true
    }

    #[inline(always)]
    fn finish(&mut self, lane: usize, id: RequestId) {
        if self.lanes[lane].done.replace(id).is_none() {
            self.to_report.push(lane);
        }
    }

    #[cold]
    fn fail(&mut self, lane: usize, id: RequestId, why: String) {
        if !std::mem::replace(&mut self.lanes[lane].stopped, true) {
            self.failures.push(Completion::failure(id, Status::Local(why), 0));
        }
    }

    /// Completes the deferred requests whose GPU copies are done, and applies their signals.
    fn release_deferred(&mut self) {
        let reached = match self.copies.advance() {
            Ok(reached) => reached,
            Err(why) => return self.fail_deferred(&why),
        };
        while let Some(request) = self.deferred.front().filter(|request| request.mark <= reached) {
            let &Deferred { lane, id, signal, .. } = request;
            self.deferred.pop_front();
            if !self.lanes[lane].stopped {
                if let Some(HostAdd { slot, address, amount }) = signal {
                    // SAFETY: `start` checked the word, and its region is kept until after this.
                    unsafe { add(slot, address, amount) };
                }
                self.finish(lane, id);
            }
        }
        self.retired.retain(|&(mark, _)| mark > reached);
    }

    /// Fails all deferred requests. They stay queued, which keeps their regions alive for the
    /// copies that may still be running.
    #[cold]
    fn fail_deferred(&mut self, why: &str) {
        for position in 0..self.deferred.len() {
            let Deferred { lane, id, .. } = self.deferred[position];
            if !self.lanes[lane].stopped {
                self.fail(lane, id, why.into());
            }
        }
    }
}

impl Transport for ShmTransport {
    type Region = Region;

    fn limits(&self) -> Limits {
        Limits {
            queue_depth: self.queue_depth,
            max_host_message: MAX_HOST_MESSAGE,
            max_gpu_message: MAX_GPU_MESSAGE,
            flush_reads: false,
        }
    }

    fn set_region(&mut self, slot: u32, region: Option<Region>) -> Option<Region> {
        let extent = |rank| {
            let memory = region.as_ref()?.of(rank)?;
            Some(Extent {
                address: memory.address(),
                kernel_address: memory.kernel_address(),
                len: memory.bytes(),
                on_gpu: memory.memory() == Memory::Device,
            })
        };
        self.extents[slot as usize] =
            (0..self.world).map(|rank| extent(rank).unwrap_or_default()).collect();
        let old = std::mem::replace(&mut self.regions[slot as usize], region);
        if let (Some(old), Some(last)) = (&old, self.deferred.back()) {
            self.retired.push((last.mark, old.clone()));
        }
        old
    }

    #[inline(always)]
    fn push(&mut self, lane: LaneId, id: RequestId, work: Work) {
        let index = lane.index(self.world);
        if self.lanes[index].stopped {
            return;
        }
        match self.start(index, lane.peer as usize, work) {
            Ok(signal) if self.lanes[index].busy_until > self.copies.reached() => {
                // Marks never decrease along `deferred`, so that it can be released from the front.
                let busy_until = self.lanes[index].busy_until;
                let last = self.deferred.back().map_or(0, |last| last.mark);
                let own_mark = (busy_until > last).then_some(busy_until);
                let mark = last.max(busy_until);
                self.lanes[index].busy_until = mark;
                self.deferred.push_back(Deferred { mark, own_mark, lane: index, id, signal });
            }
            Ok(_) => self.finish(index, id),
            Err(why) => self.fail(index, id, why),
        }
    }

    #[inline]
    fn push_batch(&mut self, lane: LaneId, batch: &Batch) {
        let index = lane.index(self.world);
        let state = &self.lanes[index];
        let is_ready = !state.stopped && state.busy_until <= self.copies.reached();
        if is_ready && self.copy_batch(lane.peer as usize, batch) {
            return self.finish(index, batch.last_id());
        }
        for (id, work) in batch.requests() {
            self.push(lane, id, work);
        }
    }

    #[inline]
    fn submit(&mut self) {}

    /// Follows the GPU's copies. That is done here, and not in `poll`, because nobody polls for an
    /// abandoned lane.
    #[inline]
    fn serve(&mut self) -> bool {
        if !self.deferred.is_empty() {
            self.release_deferred();
        }
        false
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        let done = self.to_report.drain(..).filter_map(|lane| self.lanes[lane].done.take());
        completions.extend(done.map(Completion::success));
        completions.append(&mut self.failures);
    }

    fn abandon(&mut self, lane: LaneId) {
        let lane = lane.index(self.world);
        self.lanes[lane].stopped = true;
        for request in self.deferred.iter().filter(|request| request.lane == lane) {
            if let Some(mark) = request.own_mark {
                self.copies.cancel(mark);
            }
        }
    }

    #[inline(always)]
    fn device(&self, _: LaneId) -> u8 {
        0
    }

    fn route(&self, _device: u8, _: LaneId) -> Route {
        Route::named("shm")
    }
}
