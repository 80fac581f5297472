//! A batch has the effect of its requests, on every path and in every kind of memory.

use super::batch_model::{add_windows, check_batches, offsets, works};
use super::rig::{Kind, Rig};
use gin_proxy::mixed::Carrier;

#[test]
fn a_batch_moves_the_bytes_of_each_request_and_no_others() {
    for carrier in [Carrier::Shm, Carrier::Tcp] {
        for kind in [Kind::Host, Kind::Gpu, Kind::Owned] {
            check_batches(Rig::uniform(2, carrier), kind);
        }
    }
}

#[test]
fn a_request_that_is_out_of_range_in_a_batch_is_the_one_that_fails() {
    let mut offsets = offsets();
    offsets[13].remote = 1 << 20;
    for carrier in [Carrier::Shm, Carrier::Tcp] {
        for work in works(&offsets) {
            let mut rig = Rig::uniform(2, carrier);
            add_windows(&mut rig, Kind::Host);
            rig.ranks[0].push_batch(0, 1, work, &offsets);
            rig.finish();
            let (request, why) = rig.ranks[0].failure(0, 1);
            assert_eq!(request, 13);
            assert!(why.contains("outside"), "{why}");
        }
    }
}
