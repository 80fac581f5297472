//! Counters and flushes of one peer.

use crate::rig::*;
use gin_device::abi::{COUNTER_SHIFT, Descriptor, flag};
use gin_proxy::{Limits, Loss, Receipt};

fn counted(descriptor: Descriptor, counter: u64) -> Descriptor {
    Descriptor {
        flags: flag::COUNTED,
        operand: descriptor.operand | counter << COUNTER_SHIFT,
        ..descriptor
    }
}

/// What a flush of `peer` posts.
fn flush_peer(peer: u32) -> Descriptor {
    Descriptor { flags: flag::PUBLISHED, operand: 0, ..signal(peer) }
}

/// The ticket, counter and loss of each receipt that has come due.
fn due(rig: &mut Rig) -> Vec<(u64, Option<usize>, Option<Loss>)> {
    rig.first_incomplete(0);
    rig.dispatcher
        .take_receipts(0)
        .map(|Receipt { ticket, counter, loss, .. }| (ticket, counter, loss))
        .collect()
}

#[test]
fn a_flush_of_one_peer_waits_for_that_peer_alone() {
    let mut rig = Rig::new();
    let sent = rig.post(0, [put(1, 8), put(2, 8), flush_peer(1), flush_peer(2), put(2, 8)]);
    assert_eq!((sent.len(), due(&mut rig)), (3, vec![]));
    rig.complete([sent[1].succeeds()]);
    assert_eq!((due(&mut rig), rig.first_incomplete(0)), (vec![(3, None, None)], 0));
    rig.complete([sent[0].succeeds()]);
    assert_eq!(due(&mut rig), [(2, None, None)]);
}

#[test]
fn a_split_put_is_counted_once_after_its_last_piece() {
    let mut rig = Rig::with_limits(Limits { max_host_message: 100, queue_depth: 2, ..LIMITS });
    let first = rig.post(0, [counted(put(1, 250), 3)]);
    rig.complete([first[1].succeeds()]);
    assert_eq!(due(&mut rig), []);
    let last = rig.turn(0);
    rig.complete([last[0].succeeds()]);
    assert_eq!(due(&mut rig), [(0, Some(3), None)]);
}

#[test]
fn a_get_into_gpu_memory_is_counted_after_its_flush_read() {
    let mut rig = Rig::with_limits(Limits { flush_reads: true, ..LIMITS });
    let sent = rig.post(0, [counted(Descriptor { local_window: GPU, ..get(1, 8) }, 0)]);
    rig.complete([sent[0].succeeds()]);
    assert_eq!(due(&mut rig), []);
    let flush = rig.sent();
    rig.complete([flush[0].succeeds()]);
    assert_eq!(due(&mut rig), [(0, Some(0), None)]);
}

#[test]
fn lost_and_refused_work_is_never_a_success() {
    let mut rig = Rig::new();
    let sent = rig.post(0, [counted(put(1, 8), 1)]);
    rig.complete([sent[0].fails(RETRY_EXC_ERR, 0)]);
    rig.post(0, [flush_peer(1)]);
    assert_eq!(
        due(&mut rig),
        [(0, Some(1), Some(Loss::Unreachable(1))), (1, None, Some(Loss::Unreachable(1)))]
    );

    assert!(
        rig.post(
            0,
            [counted(put(2, 8), LAYOUT.signals.into()), counted(put(2, 8), 1), flush_peer(WORLD)]
        )
        .is_empty()
    );
    assert_eq!(due(&mut rig), [(2, None, Some(Loss::Refused)), (3, Some(1), Some(Loss::Refused))]);
}

#[test]
fn receipts_for_a_stuck_peer_are_bounded() {
    let mut rig = Rig::new();
    let sent = rig.post(0, [put(1, 8)]);
    let taken = (0..100_000).take_while(|_| rig.offer(0, flush_peer(1))).count();
    rig.complete([sent[0].succeeds()]);
    assert!(taken < 100_000 && due(&mut rig).len() == taken && rig.offer(0, flush_peer(1)));
}
