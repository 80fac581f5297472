//! A full send queue makes work wait. It is never an error.

use crate::rig::*;
use gin_device::abi::Descriptor;
use gin_proxy::{Limits, Work};

const DEPTH: usize = 4;
/// The engine's backlog for one peer.
const BACKLOG: usize = 256;

#[test]
fn a_full_send_queue_is_never_overrun_and_keeps_order() {
    const PUTS: u64 = 1000;
    let write = |n: u64| Work::Write { from: at(HOST, 0), to: at(HOST, 8 * n), len: 8 };
    let expected: Vec<_> = (0..PUTS).flat_map(|n| [write(n), add(false)]).collect();
    // Odd depths part a put from its signal.
    for depth in [1, 3, 4] {
        let mut rig = Rig::with_limits(Limits { queue_depth: depth, ..LIMITS });
        let mut sent = Vec::new();
        let mut posted = 0;
        for completed in 0..expected.len() {
            while posted < PUTS
                && rig.offer(0, Descriptor { remote_offset: 8 * posted, amount: 1, ..put(1, 8) })
            {
                posted += 1;
            }
            sent.extend(rig.turn(0));
            assert_eq!(sent.len(), expected.len().min(completed + depth as usize));
            assert_eq!(rig.first_incomplete(0), completed as u64 / 2);
            rig.complete([sent[completed].succeeds()]);
        }
        assert_eq!(works(&sent), expected);
        assert_eq!(rig.first_incomplete(0), PUTS);
        assert!(rig.health.first_error().is_none() && rig.dispatcher.discarded(0).is_none());
    }
}

#[test]
fn one_success_makes_room_for_all_of_the_requests_before_it() {
    let mut rig = Rig::with_limits(Limits { queue_depth: DEPTH as u32, ..LIMITS });
    let sent = rig.post(0, [put(1, 8); 3 * DEPTH]);
    rig.complete([sent[DEPTH - 1].succeeds()]);
    assert_eq!(rig.turn(0).len(), DEPTH);
    assert_eq!(rig.first_incomplete(0), DEPTH as u64);
}

#[test]
fn a_stuck_peer_delays_no_other_until_its_backlog_is_full() {
    let mut rig = Rig::with_limits(Limits { queue_depth: DEPTH as u32, ..LIMITS });
    let stuck = rig.post(0, [put(1, 8); DEPTH]);
    for _ in 0..BACKLOG {
        let sent = rig.post(0, [put(1, 8), put(2, 8)]);
        assert_eq!(sent.iter().map(|pushed| pushed.lane).collect::<Vec<_>>(), [lane(0, 2)]);
        rig.complete([sent[0].succeeds()]);
    }
    // This descriptor stays in the ring, and holds up whatever is behind it.
    assert!(!rig.offer(0, put(1, 8)));
    assert_eq!(rig.first_incomplete(0), 0);

    rig.complete([stuck[0].succeeds()]);
    assert!(rig.offer(0, put(1, 8)));
    assert!(rig.dispatcher.discarded(0).is_none());
}
