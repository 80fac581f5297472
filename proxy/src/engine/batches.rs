//! Sorts a run of repeats by peer, so that each lane's share is issued as a batch.
//!
//! Finding the lane, checking its room and looking up its regions is most of the work of a small put.
//! A batch does that once, and needs only one signal.

use super::issue::Issuer;
use super::lane::Lane;
use super::repeat::{RepeatTemplate, shared_bits};
use super::validate::Validator;
use crate::transport::{Batch, Offsets, Transport};
use bytemuck::Zeroable;
use gin_device::abi::Descriptor;
use gin_device::ring::Consumer;

/// The most bytes in a batch of more than one operation. The signal and the completion of its first
/// operation wait for all of them.
const MAX_BYTES: u64 = 32 << 10;

/// The repeats for one peer that have left the ring, and are not issued yet.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct PendingBatch {
    len: u32,
    /// How many operations the batch can take. It is zero unless the peer is in `Batches::peers`.
    capacity: u32,
    first_ticket: u64,
    offsets: [Offsets; Batch::MAX_LEN],
}

/// The run that is being taken from a ring, if there is one. No run outlasts its turn, so all
/// channels share this.
pub struct Batches {
    template: Option<RepeatTemplate>,
    /// Indexed by peer. The memory is zeroed lazily, so unused peers cost nothing.
    pending: Vec<PendingBatch>,
    /// The peers that the run has had operations for.
    peers: Vec<usize>,
}

impl Batches {
    pub fn new(world: usize) -> Self {
        let pending = bytemuck::zeroed_vec(world);
        Self { template: None, pending, peers: Vec::with_capacity(world) }
    }

    /// Starts a run of repeats of a descriptor that has just been issued whole, if its kind has any.
    #[inline]
    pub fn start_run(&mut self, validator: &Validator, words: [u64; 4]) {
        self.template = RepeatTemplate::new(validator, words);
    }

    #[inline]
    pub fn is_in_run(&self) -> bool {
        self.template.is_some()
    }

    /// Takes repeats until `budget` is spent, or the next descriptor is no repeat or finds no room.
    /// Returns their cost. This is the hot loop.
    #[inline(never)]
    pub fn take_repeats<T: Transport>(
        &mut self,
        issuer: &mut Issuer<T>,
        lanes: &mut [Lane],
        ring: &mut Consumer,
        budget: i64,
    ) -> i64 {
        let Some(template) = &self.template else { return 0 };
        let cost = 1 + issuer.cost(&template.operation, template.operation.len);
        let most = (budget.max(0) as u32).div_ceil(cost as u32) as usize;
        let capacity = (MAX_BYTES / template.operation.len.max(1)).clamp(1, Batch::MAX_LEN as u64);
        let pending = &mut self.pending[..];
        let peers = &mut self.peers;
        // Issues the peer's batch if it has one, and makes room for another if the lane has any.
        let mut next_batch = |peer: usize, batch: &mut PendingBatch, ticket| {
            let lane = &mut lanes[peer];
            if batch.capacity == 0 {
                peers.push(peer);
            } else {
                issue(issuer, lane, template, batch);
            }
            batch.first_ticket = ticket;
            batch.capacity = issuer.room(lane).min(capacity as u32);
            batch.capacity > 0
        };
        let bounds = template.bounds;
        let taken = ring.take_like(template.words, shared_bits(), most, |ticket, words| {
            let repeat = Descriptor::decode(words);
            let peer = repeat.peer as usize;
            let (Some(offsets), Some(batch)) = (bounds.check(&repeat), pending.get_mut(peer))
            else {
                return false;
            };
            if batch.len == batch.capacity && !next_batch(peer, batch, ticket) {
                return false;
            }
            batch.offsets[batch.len as usize % Batch::MAX_LEN] = offsets;
            batch.len += 1;
            true
        });
        cost * taken as i64
    }

    /// Issues what is left of the run. Nothing else may be issued on the channel before that.
    #[inline]
    pub fn end_run<T: Transport>(&mut self, issuer: &mut Issuer<T>, lanes: &mut [Lane]) {
        if self.is_in_run() {
            self.issue_all(issuer, lanes);
            self.template = None;
        }
    }

    /// With many peers the batches are short, so this loop makes no call for each.
    #[inline(never)]
    fn issue_all<T: Transport>(&mut self, issuer: &mut Issuer<T>, lanes: &mut [Lane]) {
        let Some(template) = &self.template else { return };
        let model = template.operation;
        for &peer in &self.peers {
            let batch = &mut self.pending[peer];
            let offsets = &batch.offsets[..batch.len as usize];
            issuer.issue_batch(&mut lanes[peer], &model, batch.first_ticket, offsets);
            batch.len = 0;
            batch.capacity = 0;
        }
        self.peers.clear();
    }
}

/// Issues a batch, and empties it.
#[inline(never)]
fn issue<T: Transport>(
    issuer: &mut Issuer<T>,
    lane: &mut Lane,
    template: &RepeatTemplate,
    batch: &mut PendingBatch,
) {
    let offsets = &batch.offsets[..batch.len as usize];
    issuer.issue_batch(lane, &template.operation, batch.first_ticket, offsets);
    batch.len = 0;
}
