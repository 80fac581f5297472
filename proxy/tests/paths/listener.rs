//! Who gets in at a transport's listener, and what a member can do with bad frames.

use crate::model::Random;
use crate::rig::options;
use gin_proxy::mixed::{Carrier, Mixed, MixedTransport, Options};
use gin_proxy::{Allocation, Fabric, LaneId, Place, RequestId, Transport, Usage, Work};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

/// A rank whose transport is open but not connected.
struct Opened {
    fabric: Mixed,
    transport: MixedTransport,
    addresses: Vec<Vec<u8>>,
}

fn open_pair(adjust: impl Fn(Options) -> Options) -> [Opened; 2] {
    [0, 1].map(|rank| {
        let fabric = Mixed::new(adjust(options(rank, vec![Carrier::Tcp; 2])), None);
        let (transport, addresses) = fabric.open(&[0]).unwrap();
        Opened { fabric, transport, addresses }
    })
}

fn addresses_for(rank: usize, pair: &[Opened; 2]) -> [Vec<u8>; 2] {
    pair.each_ref().map(|opened| opened.addresses[rank].clone())
}

/// Where rank 0 listens, and its secret.
fn listener_of(pair: &[Opened; 2]) -> (SocketAddr, [u8; 16]) {
    postcard::from_bytes::<Option<_>>(&pair[0].addresses[1]).unwrap().unwrap()
}

fn hello(secret: [u8; 16], rank: u32, socket: u32) -> Vec<u8> {
    [&secret[..], &rank.to_le_bytes(), &socket.to_le_bytes()].concat()
}

#[test]
fn strangers_neither_get_in_nor_disturb() {
    let mut pair = open_pair(|options| options);
    let (at, secret) = listener_of(&pair);
    let mut near_miss = secret;
    near_miss[15] ^= 1;
    let said = [
        hello(near_miss, 1, 0),
        hello(secret, 9, 0),
        hello(secret, 1, 99),
        vec![1],
        Random(0).bytes(999),
    ];
    let call = |said: &[u8]| {
        let mut stranger = TcpStream::connect(at).unwrap();
        stranger.write_all(said).unwrap();
        stranger
    };
    let mut strangers: Vec<_> = said.iter().map(|said| call(said)).collect();
    strangers.extend((0..100).map(|_| call(&[])));
    drop(call(&[]));

    let addresses = [0, 1].map(|rank| addresses_for(rank, &pair));
    std::thread::scope(|scope| {
        for (Opened { fabric, transport, .. }, addresses) in pair.iter_mut().zip(&addresses) {
            scope.spawn(|| fabric.connect(transport, addresses).unwrap());
        }
    });
    assert!(strangers.iter_mut().all(|stranger| stranger.read(&mut [0]).unwrap_or(0) == 0));
}

#[test]
fn a_peer_that_never_comes_is_named_with_its_address_and_the_setting() {
    for rank in [0, 1] {
        let mut pair =
            open_pair(|options| Options { timeout: Duration::from_millis(50), ..options });
        let addresses = addresses_for(rank, &pair);
        let at = listener_of(&pair).0;
        let Opened { fabric, transport, .. } = &mut pair[rank];
        let message = fabric.connect(transport, &addresses).unwrap_err().0;
        let parts = [&format!("rank {}", 1 - rank), &at.to_string(), "GIN_SOCKET_IFNAME"];
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn an_abort_ends_the_wait_for_peers() {
    let mut pair = open_pair(|options| {
        options.health.abort();
        options
    });
    let addresses = addresses_for(0, &pair);
    let Opened { fabric, transport, .. } = &mut pair[0];
    assert!(fabric.connect(transport, &addresses).unwrap_err().0.contains("aborted"));
}

/// A header for slot 0, as the module `staging::frame` lays it out.
fn frame(kind: u8, channel: u16, len: u32, offset: u64, operand: u64) -> Vec<u8> {
    let words = [u64::from(kind) | u64::from(channel) << 16, u64::from(len) << 32, offset, operand];
    bytemuck::bytes_of(&words).into()
}

/// Plays rank 1, sends `bytes` and stops sending. Returns why rank 0's own request then fails.
fn send_to_rank_0(bytes: &[u8]) -> String {
    let mut pair = open_pair(|options| Options { sockets: 1, ..options });
    let (at, secret) = listener_of(&pair);
    let addresses = addresses_for(0, &pair);
    let Opened { fabric, transport, .. } = &mut pair[0];
    let mut member = TcpStream::connect(at).unwrap();
    member.write_all(&hello(secret, 1, 0)).unwrap();
    fabric.connect(transport, &addresses).unwrap();
    let offer = fabric.offer(&Arc::new(Allocation::host(4096).unwrap()), Usage::Data).unwrap();
    transport
        .set_region(0, Some(fabric.attach(&offer.held, &[offer.key.clone(), offer.key]).unwrap()));

    let read = Work::Read { from: Place::default(), to: Place::default(), len: 4096 };
    transport.push(LaneId { channel: 0, peer: 1 }, RequestId(0), read);
    transport.submit();
    member.write_all(bytes).unwrap();
    member.shutdown(std::net::Shutdown::Write).unwrap();
    let mut completions = Vec::new();
    while completions.is_empty() {
        transport.serve();
        transport.poll(&mut completions);
    }
    completions.remove(0).failure.unwrap().status.to_string()
}

#[test]
fn a_frame_that_makes_no_sense_ends_the_connection_with_its_cause() {
    for (bytes, cause) in [
        (frame(0, 0, 0, 0, 0), "an unknown kind of frame"),
        (frame(4, 1, 0, 0, 0), "an unknown channel"),
        (frame(1, 0, u32::MAX, 0, 0), "an overlong frame"),
        (frame(6, 0, 4097, 0, 0), "data that was not asked for"),
        (frame(7, 0, 0, 0, 1), "an acknowledgement of what was not sent"),
    ] {
        assert_eq!(send_to_rank_0(&bytes), format!("rank 1 broke the staging protocol: {cause}"));
    }
}

#[test]
fn random_frames_cause_no_panic() {
    let mut random = Random(5);
    for _ in 0..200 {
        let mut bytes = Vec::new();
        for _ in 0..20 {
            let kind = [1, 2, 3, 4, 5, 8][random.below(6) as usize];
            let mut number = || [0, 8, 8, 16, 3, 4090, u64::MAX][random.below(7) as usize];
            let len = number() as u32 % 5000;
            let offset = number();
            let operand = number();
            bytes.extend(frame(kind, 0, len, offset, operand));
            bytes.extend(random.bytes(if kind < 3 { len as usize } else { 0 }));
        }
        send_to_rank_0(&bytes[..bytes.len() - random.below(40) as usize]);
    }
}
