//! What the process's error store is told when a lane fails.

use crate::rig::*;
use gin_proxy::{ErrorReader, ErrorRecord, Failure, FailureKind, RequestKind, Status};
use std::time::{Duration, SystemTime};

/// The other tests' records are in the same store.
fn read(reader: &mut ErrorReader, rig: &Rig) -> Vec<ErrorRecord> {
    let own = |record: &ErrorRecord| record.communicator == rig.health.communicator.get();
    reader.read().into_iter().filter(own).collect()
}

#[test]
fn fifty_flush_errors_fold_into_their_cause_which_two_readers_each_get_once() {
    let mut rig = Rig::new();
    let started = SystemTime::now();
    let mut readers = [ErrorReader::new(), ErrorReader::new()];
    rig.post(0, [put(1, 8), put(2, 8)]);
    let cause = rig.post(0, [get(1, 100)])[0];
    let flushed = rig.post(0, [put(1, 8); 50]);
    rig.complete([cause.fails(RETRY_EXC_ERR, 0x81)]);
    let early = read(&mut readers[0], &rig);
    rig.complete(flushed.iter().map(|pushed| pushed.fails(WR_FLUSH_ERR, 0xf9)));

    assert_eq!(read(&mut readers[1], &rig), early);
    assert!(readers.iter_mut().all(|reader| read(reader, &rig).is_empty()));
    let [record] = &early[..] else { panic!("{early:?}") };
    assert_eq!((&record.error, record.flushed, record.survived), (&rig.failure(), 50, false));
    assert_eq!(record.error.status.name(), "IBV_WC_RETRY_EXC_ERR");
    assert_eq!(record.error.opcode(), Some("IBV_WR_RDMA_READ"));
    assert!(record.time >= started && !record.host.is_empty());
}

#[test]
fn a_cause_that_is_polled_after_its_flush_errors_is_still_the_one_blamed() {
    let mut rig = Rig::new();
    let sent = rig.post(0, [get(1, 100), put(1, 8)]);
    rig.complete([sent[1].fails(WR_FLUSH_ERR, 0), sent[0].fails(REM_ACCESS_ERR, 0)]);
    assert_eq!(rig.failure().status, Status::Verbs(REM_ACCESS_ERR));
}

#[test]
fn flush_errors_with_no_cause_make_one_record_that_says_where_to_look() {
    let mut rig = Rig::new();
    let sent = rig.post(0, [get(1, 100), put(1, 8), put(1, 8)]);
    rig.complete(sent.iter().map(|pushed| pushed.fails(WR_FLUSH_ERR, 0)));

    let records = read(&mut ErrorReader::new(), &rig);
    let [record] = &records[..] else { panic!("{records:?}") };
    assert_eq!((record.error.kind, record.flushed), (RequestKind::Get, 2));
    assert!(record.error.to_string().contains("earlier error here or on the peer"));
}

#[test]
fn requests_for_a_peer_that_has_died_make_one_record_that_says_so() {
    let mut rig = Rig::new();
    rig.post(0, [put(2, 8), get(1, 100), put(1, 8), put(1, 8)]);
    rig.health.record_failure(Failure::of(1, FailureKind::Died, "rank 1 died"));
    for _ in 0..2 {
        rig.advance(Duration::from_millis(10));
    }

    let records = read(&mut ErrorReader::new(), &rig);
    let [ErrorRecord { error, flushed: 2, survived: false, .. }] = &records[..] else {
        panic!("{records:?}")
    };
    assert_eq!((error.peer, error.kind, error.bytes), (1, RequestKind::Get, 100));
    assert_eq!(error.status, Status::PeerFailed("rank 1 died".into()));
    assert!(error.route.remote_gid.is_some());
}
