//! Sockets refer to the send pool's pages, so a block must stay as it is until its peer has read it.
//! On a system without huge pages these tests pass too, since everything is then copied.

use crate::fake_gpu::FakeGpu;
use crate::rig::{Kind, Rig, at};
use gin_proxy::mixed::Carrier;
use gin_proxy::staging::{Buffers, Streams};
use gin_proxy::tcp::TcpStreams;
use gin_proxy::{SIGNAL_SLOT, Transport, Work};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;

/// A put that fits into a new socket's buffers, and one that takes every block of the pool in turn.
const SHORT: u32 = 300_000;
const LONG: u32 = 8 << 20;

fn noise(seed: u64, len: u32) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Rank 0 sends `len` bytes of noise to `peer`, and then a signal.
fn put(rig: &mut Rig, peer: usize, len: u32) {
    rig.ranks[0].write(at(1, 3), &noise(peer as u64, len));
    rig.ranks[0].post(0, peer, Work::Write { from: at(1, 3), to: at(1, 5), len });
    rig.ranks[0].post(0, peer, Work::Add { to: at(SIGNAL_SLOT, 0), amount: 1, after_reads: false });
}

fn put_to_a_frozen_peer(rig: &mut Rig, peer: usize) {
    put(rig, peer, SHORT);
    for _ in 0..500 {
        rig.ranks[0].step();
    }
}

fn assert_arrives(rig: &mut Rig, peer: usize, len: u32) {
    rig.run_some(&[0, peer], |ranks| ranks[peer].word(at(SIGNAL_SLOT, 0)) == 1);
    let is_intact = rig.ranks[peer].read(at(1, 5), len as usize) == noise(peer as u64, len);
    assert!(is_intact, "rank {peer} has its signal, and other data than was sent");
}

fn rig(world: usize) -> Rig {
    let mut rig = Rig::uniform(world, Carrier::Tcp);
    rig.add_window(1, Kind::Gpu, u64::from(LONG) + 16);
    rig
}

#[test]
fn a_peer_that_reads_late_gets_its_own_data() {
    for is_given_up in [false, true] {
        let mut rig = rig(3);
        put_to_a_frozen_peer(&mut rig, 1);
        if is_given_up {
            rig.ranks[0].transport().stop_serving(1);
        }
        put(&mut rig, 2, LONG);
        assert_arrives(&mut rig, 2, LONG);
        assert_arrives(&mut rig, 1, SHORT);
    }
}

#[test]
fn lost_peers_do_not_use_up_the_pool() {
    const LOST: usize = 14;
    let mut rig = rig(LOST + 2);
    for peer in 2..LOST + 2 {
        put_to_a_frozen_peer(&mut rig, peer);
        rig.ranks[0].transport().stop_serving(peer);
    }
    put(&mut rig, 1, LONG);
    assert_arrives(&mut rig, 1, LONG);
}

#[test]
fn puts_that_share_blocks_arrive_whole() {
    let mut rig = rig(2);
    let mut random = fastrand::Rng::with_seed(7);
    rig.ranks[0].write(at(1, 3), &noise(1, LONG));
    let mut sent = 0;
    while sent < LONG {
        let len = random.u32(1..150_000).min(LONG - sent);
        let offset = u64::from(sent);
        rig.ranks[0].post(
            0,
            1,
            Work::Write { from: at(1, 3 + offset), to: at(1, 5 + offset), len },
        );
        sent += len;
    }
    rig.ranks[0].post(0, 1, Work::Add { to: at(SIGNAL_SLOT, 0), amount: 1, after_reads: false });
    assert_arrives(&mut rig, 1, LONG);
}

#[test]
fn long_gets_are_answered_from_blocks_that_come_back() {
    let mut rig = rig(2);
    rig.ranks[1].write(at(1, 7), &noise(1, LONG));
    rig.ranks[0].post(0, 1, Work::Read { from: at(1, 7), to: at(1, 1), len: LONG });
    rig.finish();
    assert!(rig.ranks[0].read(at(1, 1), LONG as usize) == noise(1, LONG));
}

/// The bytes that are pinned anew when that GPU's next agent gets its buffers.
fn pinned_for_next_agent(gpu: &FakeGpu) -> usize {
    let before = gpu.controls.pinned_bytes.load(Relaxed);
    drop(Buffers::new(gpu, true).unwrap());
    gpu.controls.pinned_bytes.load(Relaxed) - before
}

#[test]
fn a_pool_serves_the_next_communicator_unless_a_peer_may_yet_read_it() {
    let gpu = FakeGpu::default();
    let new_pool = pinned_for_next_agent(&gpu);
    let reused_pool = pinned_for_next_agent(&gpu);
    for (is_read, expected) in [(true, reused_pool), (false, new_pool)] {
        let mut rig = rig(2);
        put_to_a_frozen_peer(&mut rig, 1);
        if is_read {
            rig.finish();
        }
        rig.ranks[0].transport = None;
        assert_eq!(pinned_for_next_agent(&rig.ranks[0].gpu), expected);
    }
}

#[test]
fn splicing_to_a_peer_that_has_left_raises_no_signal() {
    // SAFETY: it restores what a C program has. The other tests never raise the signal either.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    socket.set_nonblocking(true).unwrap();
    drop(listener.accept().unwrap());
    let mut streams = TcpStreams::new(0, vec![vec![], vec![socket]]).unwrap();
    // The first bytes are taken, and are answered with a reset.
    let taken = (0..1000).take_while(|_| streams.splice(1, &[1; 4096]) > 0).count();
    assert!(taken < 1000);
    assert_eq!(streams.splice(1, &[1; 4096]), 0);
}
