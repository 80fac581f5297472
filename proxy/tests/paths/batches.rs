//! A batch has the effect of its requests, on every path and in every kind of memory.

use super::rig::{Kind, Rig, at};
use gin_proxy::mixed::Carrier;
use gin_proxy::{Offsets, Work};

const LOCAL: u32 = 1;
const REMOTE: u32 = 2;
const BYTES: u64 = 512;
const LEN: u32 = 5;

/// Two ranks whose windows hold random bytes.
fn rig(carrier: Carrier, kind: Kind) -> Rig {
    let mut rig = Rig::uniform(2, carrier);
    let mut random = fastrand::Rng::with_seed(1);
    for slot in [LOCAL, REMOTE] {
        rig.add_window(slot, kind, BYTES);
        for rank in &rig.ranks {
            let mut bytes = [0; BYTES as usize];
            random.fill(&mut bytes);
            rank.write(at(slot, 0), &bytes);
        }
    }
    rig
}

fn offsets() -> Vec<Offsets> {
    (0..20).map(|n| Offsets { local: 7 * (n * 3 % 20), remote: 400 - 11 * n }).collect()
}

/// A write, a read and a value, each as the last of a batch with these offsets.
fn works(offsets: &[Offsets]) -> [Work; 3] {
    let last = offsets[offsets.len() - 1];
    let local = at(LOCAL, last.local);
    let remote = at(REMOTE, last.remote);
    [
        Work::Write { from: local, to: remote, len: LEN },
        Work::Read { from: remote, to: local, len: LEN },
        Work::Value { value: last.local, to: remote, len: LEN, is_packet: false },
    ]
}

#[test]
fn a_batch_moves_the_bytes_of_each_request_and_no_others() {
    let offsets = offsets();
    for carrier in [Carrier::Shm, Carrier::Tcp] {
        for kind in [Kind::Host, Kind::Gpu, Kind::Owned] {
            let mut rig = rig(carrier, kind);
            let contents = |rig: &Rig| {
                let local = rig.ranks[0].read(at(LOCAL, 0), BYTES as usize);
                (local, rig.ranks[1].read(at(REMOTE, 0), BYTES as usize))
            };
            let [write, read, value] = works(&offsets);
            // In this order, each changes what the one before has left.
            for work in [write, value, read] {
                let (mut local, mut remote) = contents(&rig);
                for each in &offsets {
                    let local = &mut local[each.local as usize..][..LEN as usize];
                    let remote = &mut remote[each.remote as usize..][..LEN as usize];
                    match work {
                        Work::Write { .. } => remote.copy_from_slice(local),
                        Work::Read { .. } => local.copy_from_slice(remote),
                        _ => remote.copy_from_slice(&each.local.to_le_bytes()[..LEN as usize]),
                    }
                }
                rig.ranks[0].push_batch(0, 1, work, &offsets);
                rig.finish();
                assert_eq!(contents(&rig), (local, remote), "{carrier:?}, {kind:?}, {work:?}");
            }
            assert_eq!(rig.ranks[0].lane(0, 1).done as usize, 3 * offsets.len());
        }
    }
}

#[test]
fn a_request_that_is_out_of_range_in_a_batch_is_the_one_that_fails() {
    let mut offsets = offsets();
    offsets[13].remote = 1 << 20;
    for carrier in [Carrier::Shm, Carrier::Tcp] {
        for work in works(&offsets) {
            let mut rig = rig(carrier, Kind::Host);
            rig.ranks[0].push_batch(0, 1, work, &offsets);
            rig.finish();
            let (request, why) = rig.ranks[0].failure(0, 1);
            assert_eq!(request, 13);
            assert!(why.contains("outside"), "{why}");
        }
    }
}
