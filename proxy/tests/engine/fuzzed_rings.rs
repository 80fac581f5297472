//! Mutated descriptors in a real ring. Unlike `bad_descriptors`, this also covers the engine's hot
//! loop, receipts, full queues and requests that fail.

use crate::bad_descriptors::is_in_bounds;
use crate::rig::*;
use crate::ring::Ring;
use gin_device::abi::{COUNTER_SHIFT, Descriptor, flag, opcode};
use gin_fuzz::{Case, Target};
use gin_proxy::{Engine, Limits, Memory};
use std::time::Duration;

const DESCRIPTORS: usize = 64;

fn valid(case: &mut Case) -> Descriptor {
    let opcode = case.random.u8(opcode::PUT..=opcode::PACKETS);
    let len = match opcode {
        opcode::PUT_VALUE => case.random.u64(..=8),
        opcode::ADD => 8,
        _ => case.pick(&[0, 8, 1000, 4096, 10_000]),
    };
    let [(local_window, operand), (remote_window, remote_offset)] = [(); 2].map(|()| {
        let (window, bytes) = case.pick(&[(HOST, HOST_BYTES), (GPU, GPU_BYTES)]);
        (window, case.pick(&[0, bytes - len]))
    });
    let flags = case.pick(&[0, 0, flag::WEAK, flag::COUNTED, flag::PUBLISHED]);
    let counter =
        if flags == flag::COUNTED { case.random.u64(..u64::from(LAYOUT.signals)) } else { 0 };
    Descriptor {
        opcode,
        flags,
        peer: case.random.u32(..WORLD),
        remote_window,
        remote_offset,
        local_window,
        operand: operand | counter << COUNTER_SHIFT,
        len,
        signal: case.random.u32(..LAYOUT.signals),
        amount: case.random.u32(..2),
    }
}

fn words(case: &mut Case) -> [u64; 4] {
    let valid = valid(case).encode();
    let mut bytes = case.mutate_one_in(3, bytemuck::bytes_of(&valid));
    bytes.resize(32, 0);
    bytemuck::pod_read_unaligned(&bytes)
}

#[test]
fn fuzz_ring_descriptors() {
    let target = Target { name: "rings", cost: 4, max_bytes: 256 << 10, least_percent: 75 };
    target.run(|case| {
        let limits = Limits {
            queue_depth: case.pick(&[1, 3, 64]),
            flush_reads: case.one_in(2),
            max_host_message: 4096,
            max_gpu_message: 1000,
        };
        let signal_memory =
            [(); WORLD as usize].map(|()| case.pick(&[Memory::Host, Memory::Device]));
        let Rig { dispatcher, health, .. } =
            Setup { limits, signal_memory, ..Setup::default() }.build();
        let ring = Ring::new(4);
        let first = case.boundary();
        let mut engine = Engine::new(dispatcher, ring.control_block.clone(), first);
        let descriptors = [(); DESCRIPTORS].map(|()| words(case));
        let fails_at = case.one_in(4).then(|| case.random.usize(..100));
        let mut random = case.random.fork();

        let mut posted = 0;
        let mut requests = 0;
        case.measure(|| {
            for step in 0.. {
                assert!(step < 100_000, "a flush would never return");
                let [consumed, completed] = ring.progress();
                if completed >> 1 == first.wrapping_add(DESCRIPTORS as u64) << 1 >> 1 {
                    break;
                }
                for &words in descriptors[posted..].iter().take(random.usize(..5)) {
                    let ticket = first.wrapping_add(posted as u64);
                    if ticket.wrapping_sub(consumed) == ring.slots {
                        break;
                    }
                    ring.post(ticket, words);
                    posted += 1;
                }
                engine.progress(Duration::ZERO);
                // Otherwise the first refusal would hide all the rest.
                engine.recover(|_| None);
                let fake = engine.dispatcher().transport();
                for pushed in fake.sent.drain(..random.usize(..=fake.sent.len())) {
                    assert!(is_in_bounds(&pushed), "{pushed:?}");
                    fake.script.push(match fails_at == Some(requests) {
                        true => pushed.fails(REM_ACCESS_ERR, 0),
                        false => pushed.succeeds(),
                    });
                    requests += 1;
                }
            }
        });
        assert!(engine.dispatcher().transport().sent.iter().all(is_in_bounds));
        assert!(fails_at.is_some() || health.first_error().is_none());
        requests >= DESCRIPTORS / 2
    });
}
