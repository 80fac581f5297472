//! An error describes the request that failed, wherever it comes in a batch.

use crate::rig::*;
use gin_device::abi::Descriptor;
use gin_proxy::{Limits, LinkLayer, RequestKind, Status};
use std::collections::BTreeSet;

#[test]
fn a_failure_after_a_success_names_its_own_request() {
    let mut rig = Rig::new();
    let sent = rig.post(0, [get(1, 16), put(2, 300)]);
    rig.complete([sent[0].succeeds(), sent[1].fails(REM_ACCESS_ERR, 0x88)]);

    let error = rig.failure();
    assert_eq!(error.route.device, "mlx5_0");
    assert_eq!((error.rank, error.peer, error.kind, error.bytes), (RANK, 2, RequestKind::Put, 300));
    assert_eq!((&error.status, error.vendor_error), (&Status::Verbs(REM_ACCESS_ERR), 0x88));
    assert_eq!(
        error.to_string().replace(&format!(" (hint: {})", error.hint()), ""),
        "rank 3's put of 300 bytes with rank 2 failed on mlx5_0 port 1 \
         (RoCE, GID fe80::aa to fe80::2): the peer refused access to its memory \
         (status 10, IBV_WC_REM_ACCESS_ERR), vendor error 0x88"
    );
}

#[test]
fn a_failure_amid_a_lanes_requests_blames_neither_the_oldest_nor_the_newest() {
    let mut rig = Rig::new();
    let sent = rig.post(0, [put(1, 10), get(1, 20), put(1, 30)]);
    rig.complete([sent[1].fails(REM_ACCESS_ERR, 0)]);
    assert_eq!((rig.failure().kind, rig.failure().bytes), (RequestKind::Get, 20));
}

#[test]
fn a_failure_on_the_second_device_names_its_link_layer_and_both_gids() {
    use LinkLayer::{InfiniBand, Roce};
    for (first, second, name) in [(InfiniBand, Roce, "RoCE"), (Roce, InfiniBand, "InfiniBand")] {
        let mut rig = Setup { links: vec![first, second], ..Setup::default() }.build();
        let healthy = rig.post(0, [put(2, 8)])[0];
        let broken = rig.post(1, [put(2, 8)])[0];
        rig.complete([broken.fails(RETRY_EXC_ERR, 0x81), healthy.succeeds()]);

        let error = rig.failure();
        assert_eq!(error.route.link_layer, Some(second));
        let route = format!("mlx5_1 port 2 ({name}, GID fe80::1:aa to fe80::1:2)");
        assert!(error.to_string().contains(&route), "{error}");
        assert_eq!(rig.fake().abandoned, [lane(1, 2)]);
        assert!(rig.dispatcher.discarded(0).is_none());
        assert_eq!(rig.first_incomplete(0), 1);
    }
}

#[test]
fn every_kind_of_request_fails_under_its_own_name() {
    let flushed = Descriptor { remote_window: GPU, amount: 1, ..put(1, 32) };
    for (descriptor, position, kind, phrase) in [
        (put(1, 32), 0, RequestKind::Put, "put of 32"),
        (put_value(1, 4), 0, RequestKind::PutValue, "put_value of 4"),
        (get(1, 32), 0, RequestKind::Get, "get of 32"),
        (signal(1), 0, RequestKind::Signal, "signal of 8"),
        (flushed, 1, RequestKind::FlushRead, "flush read of 1"),
    ] {
        let mut rig = Rig::with_limits(Limits { flush_reads: true, ..LIMITS });
        let sent = rig.post(0, [descriptor]);
        rig.complete([sent[position].fails(REM_ACCESS_ERR, 0)]);

        let error = rig.failure();
        assert_eq!(error.kind, kind);
        assert!(error.to_string().starts_with(&format!("rank 3's {phrase} bytes")), "{error}");
    }
}

#[test]
fn every_status_has_its_own_name_and_meaning() {
    let mut names = BTreeSet::new();
    let mut meanings = BTreeSet::new();
    for code in 0..=23 {
        let text = Status::Verbs(code).to_string();
        // Without the number, which would make any two differ.
        let (meaning, name) = text.split_once(&format!(" (status {code}, IBV_WC_")).expect(&text);
        assert!(names.insert(name.to_owned()) && meanings.insert(meaning.to_owned()), "{text}");
    }
}

fn message_for(status: u32) -> String {
    let mut rig = Rig::new();
    let sent = rig.post(0, [put(1, 8)]);
    rig.complete([sent[0].fails(status, 0)]);
    rig.failure().to_string()
}

#[test]
fn an_unknown_status_is_still_shown() {
    for code in [24, u32::MAX] {
        let message = message_for(code);
        assert!(message.contains(&format!("(status {code})")), "{message}");
        assert!(message.contains("unknown"), "{message}");
    }
}

#[test]
fn status_12_is_retries_exceeded_and_not_an_errno() {
    let message = message_for(12);
    for part in [": retries exceeded", "IBV_WC_RETRY_EXC_ERR", "with rank 1", "mlx5_0"] {
        assert!(message.contains(part), "{message}");
    }
    for cause in ["the peer exited", "a link is down", "GIN_IB_GID_INDEX"] {
        assert!(message.contains(cause), "{message}");
    }
    assert!(!message.contains("allocate"), "errno 12 is ENOMEM: {message}");
}

#[test]
fn the_hint_for_exceeded_retries_suits_the_link_layer() {
    let mut rig = Setup { links: vec![LinkLayer::InfiniBand], ..Setup::default() }.build();
    let sent = rig.post(0, [put(1, 8)]);
    rig.complete([sent[0].fails(RETRY_EXC_ERR, 0)]);
    let hint = rig.failure().hint();
    assert!(hint.contains("subnet manager") && !hint.contains("GID"), "{hint}");
}
