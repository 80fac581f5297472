//! A fabric whose peer sends a mutated address or key.

use gin_fuzz::Target;
use gin_proxy::mixed::{Carrier, Mixed, Options, PeerGpu};
use gin_proxy::{Allocation, Fabric, Memory, SetupError, Usage};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

/// It waits for no peer.
fn fabric(rank: usize, carrier: Carrier) -> Mixed {
    let options = Options {
        rank,
        carriers: vec![carrier; 2],
        same_process: vec![false; 2],
        peer_gpus: vec![PeerGpu::Same; 2],
        inbox: None,
        queue_depth: 8,
        address: Ipv4Addr::LOCALHOST.into(),
        sockets: 2,
        timeout: Duration::ZERO,
        health: Arc::default(),
    };
    Mixed::new(options, None)
}

fn was_decoded<T>(outcome: &Result<T, SetupError>) -> bool {
    !outcome.as_ref().is_err_and(|error| error.0.contains("malformed"))
}

#[test]
fn fuzz_transport_addresses() {
    let target = Target { name: "addresses", cost: 4, max_bytes: 16 << 10, least_percent: 20 };
    // Only rank 0 gets them. It dials nobody, so no mutated address is ever called.
    let ours = fabric(0, Carrier::Tcp);
    let theirs = fabric(1, Carrier::Tcp);
    let (_listening, valid) = theirs.open(&[0]).unwrap();
    target.run(|case| {
        let (mut transport, own) = ours.open(&[0]).unwrap();
        let addresses = [own[0].clone(), case.mutate(&valid[0])];
        let outcome = case.measure(|| ours.connect(&mut transport, &addresses));
        assert!(outcome.as_ref().is_err_and(|error| error.0.contains("rank 1")), "{outcome:?}");
        was_decoded(&outcome)
    });
}

/// The process and descriptor that `attach` would open for a key.
fn file_of(key: &[u8]) -> Option<(u32, i32)> {
    /// A `Result` is encoded as any enum of two variants is.
    type Handle = Result<(u32, i32, u64), Vec<u8>>;
    let (_, _, shm): (u32, Memory, Vec<u8>) = postcard::from_bytes(key).ok()?;
    let (_, _, handle): (u64, u64, Result<Handle, String>) = postcard::from_bytes(&shm).ok()?;
    handle.ok()?.ok().map(|(pid, descriptor, _)| (pid, descriptor))
}

#[test]
fn fuzz_window_keys() {
    let target = Target { name: "window keys", cost: 1, max_bytes: 16 << 10, least_percent: 20 };
    let [(ours, own), (_theirs, valid)] = [0, 1].map(|rank| {
        let fabric = fabric(rank, Carrier::Shm);
        let memory = Allocation::host(4096).unwrap();
        memory.write_host(0, &[rank as u8 + 1]);
        let offer = fabric.offer(&Arc::new(memory), Usage::Data).unwrap();
        (fabric, offer)
    });
    let file = file_of(&valid.key).expect("the layout of keys has changed");
    assert_eq!(file.0, std::process::id());
    target.run(|case| {
        // A key must not lead the test to files that are not its own.
        let mut mutated = std::iter::repeat_with(|| case.mutate(&valid.key));
        let key = mutated.find(|key| file_of(key).is_none_or(|named| named == file)).unwrap();
        let keys = [own.key.clone(), key];
        let outcome = case.measure(|| ours.attach(&own.held, &keys));
        if let Ok(region) = &outcome {
            let mut first = [0];
            match ours.mapped(region, 1) {
                Some(copy) => copy.read_host(0, &mut first),
                None => return ours.why_staged(region).expect("a reason").contains("rank 1"),
            }
            assert_eq!(first, [2], "some other memory was mapped");
        }
        was_decoded(&outcome)
    });
}
