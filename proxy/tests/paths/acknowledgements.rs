//! Writes share acknowledgements, and every one of them still completes.

use super::fake_gpu::application_memory;
use super::rig::at;
use gin_proxy::staging::{Agent, Streams, Window};
use gin_proxy::{Completion, ErrorStatus, LaneId, Memory, RequestId, Work};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut, Read};
use std::rc::Rc;

const WINDOW_BYTES: u64 = 4 << 20;
/// The length of a frame that has no payload.
const ACK_BYTES: usize = 32;

/// One end of a stream in memory, whose reads are short, as a slow network's are.
struct Pipe {
    peer: usize,
    incoming: Rc<RefCell<VecDeque<u8>>>,
    outgoing: Rc<RefCell<VecDeque<u8>>>,
    written: usize,
}

impl Streams for Pipe {
    fn reaches(&self, peer: usize) -> bool {
        peer == self.peer
    }

    fn readable(&mut self, peers: &mut Vec<usize>) {
        peers.push(self.peer);
    }

    fn read(&mut self, _: usize, to: &mut [IoSliceMut]) -> Result<usize, ErrorStatus> {
        let incoming = &mut *self.incoming.borrow_mut();
        Ok(incoming.take(1000).read_vectored(to).unwrap())
    }

    fn write(&mut self, _: usize, from: &[IoSlice]) -> usize {
        let before = self.written;
        for slice in from {
            self.outgoing.borrow_mut().extend(&**slice);
            self.written += slice.len();
        }
        self.written - before
    }

    fn close(&mut self, _: usize) {}

    fn is_flushed(&self) -> bool {
        true
    }
}

/// Writes `lens` from rank 0 to rank 1. Returns the writes that completions named, and how many
/// acknowledgements there were.
fn write_all(lens: &[u32]) -> (Vec<u64>, usize) {
    let queues: [Rc<RefCell<VecDeque<u8>>>; 2] = Default::default();
    let [mut sender, mut target] = [0, 1].map(|rank| {
        let peer = 1 - rank;
        let incoming = queues[rank].clone();
        let pipe = Pipe { peer, incoming, outgoing: queues[peer].clone(), written: 0 };
        let mut agent = Agent::new(pipe, (rank, 2), 1, None).unwrap();
        let memory = application_memory(WINDOW_BYTES, 0, Memory::Host).into();
        agent.set_window(1, Some(Window { memory, epochs: [0; 2].into() }));
        agent
    });
    for (id, &len) in (0..).zip(lens) {
        let work = Work::Write { from: at(1, 0), to: at(1, 0), len };
        sender.push(LaneId { channel: 0, peer: 1 }, RequestId(id), work);
    }
    let mut completions: Vec<Completion> = Vec::new();
    while sender.serve() | target.serve() {
        sender.poll(&mut completions);
    }
    assert!(completions.iter().all(|completion| completion.failure.is_none()));
    let completed = completions.iter().map(|completion| completion.id.0).collect();
    (completed, target.streams().written / ACK_BYTES)
}

#[test]
fn a_long_write_is_acknowledged_once() {
    assert_eq!(write_all(&[4 << 20, 1 << 20]), (vec![0, 1], 2));
}

#[test]
fn short_writes_share_an_acknowledgement_for_each_256_kib() {
    assert_eq!(write_all(&[64 << 10; 10]), (vec![3, 7, 9], 3));
}

#[test]
fn a_short_write_does_not_wait_for_a_long_one() {
    assert_eq!(write_all(&[8, 1 << 20]), (vec![0, 1], 2));
}

#[test]
fn more_writes_than_a_lane_has_credit_for_all_complete() {
    let (completed, _) = write_all(&[8; 3000]);
    assert_eq!(completed.last(), Some(&2999));
}
