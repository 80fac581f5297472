//! Pushes batches from rank 0 to rank 1, and compares both windows with plain copies.

use super::rig::{Kind, Rig, at};
use gin_proxy::{Offsets, Work};

const LOCAL: u32 = 1;
const REMOTE: u32 = 2;
const BYTES: usize = 512;
const LEN: usize = 5;

pub fn add_windows(rig: &mut Rig, kind: Kind) {
    for slot in [LOCAL, REMOTE] {
        rig.add_window(slot, kind, BYTES as u64);
    }
}

pub fn offsets() -> Vec<Offsets> {
    (0..20).map(|n| Offsets { local: 7 * (n * 3 % 20), remote: 400 - 11 * n }).collect()
}

/// A write, a read and a value, each as the last of a batch with these offsets.
pub fn works(offsets: &[Offsets]) -> [Work; 3] {
    let last = offsets[offsets.len() - 1];
    let local = at(LOCAL, last.local);
    let remote = at(REMOTE, last.remote);
    let len = LEN as u32;
    [
        Work::Write { from: local, to: remote, len },
        Work::Read { from: remote, to: local, len },
        Work::Value { value: last.local, to: remote, len, is_packet: false },
    ]
}

/// Checks that a batch of each kind moves the bytes of each of its requests, and no others.
pub fn check_batches(mut rig: Rig, kind: Kind) {
    add_windows(&mut rig, kind);
    let mut random = fastrand::Rng::with_seed(1);
    let offsets = offsets();
    for work in works(&offsets) {
        let mut local = vec![0; BYTES];
        let mut remote = vec![0; BYTES];
        random.fill(&mut local);
        random.fill(&mut remote);
        rig.ranks[0].write(at(LOCAL, 0), &local);
        rig.ranks[1].write(at(REMOTE, 0), &remote);
        for each in &offsets {
            let local = &mut local[each.local as usize..][..LEN];
            let remote = &mut remote[each.remote as usize..][..LEN];
            match work {
                Work::Write { .. } => remote.copy_from_slice(local),
                Work::Read { .. } => local.copy_from_slice(remote),
                _ => remote.copy_from_slice(&each.local.to_le_bytes()[..LEN]),
            }
        }
        rig.ranks[0].push_batch(0, 1, work, &offsets);
        rig.finish();
        assert_eq!(rig.ranks[0].read(at(LOCAL, 0), BYTES), local, "{kind:?}, {work:?}");
        assert_eq!(rig.ranks[1].read(at(REMOTE, 0), BYTES), remote, "{kind:?}, {work:?}");
    }
    assert_eq!(rig.ranks[0].lane(0, 1).done as usize, 3 * offsets.len());
}
