//! A staging agent whose peer sends mutated frames, split at arbitrary points, and may not read the
//! answers.

use crate::fake_gpu::FakeGpu;
use crate::guarded::{GUARD, Guarded};
use gin_fuzz::{Case, Target};
use gin_proxy::staging::{Agent, Buffers, Streams, Window};
use gin_proxy::{ErrorStatus, LaneId, Memory, Place, RequestId, Work};
use std::io::{Cursor, IoSlice, IoSliceMut, Read};
use std::sync::atomic::Ordering::Relaxed;

const PEER: usize = 1;
const CHANNELS: usize = 4;
const EPOCH: u32 = 7;
/// By slot: the length, the skew and the memory.
const WINDOWS: [(u64, u64, Memory); 4] = [
    (20_000, 0, Memory::Host),
    (20_000, 0, Memory::Device),
    (1001, 3, Memory::Host),
    (1001, 3, Memory::Device),
];

// The protocol is spelt out here, so that a change to it shows.
const WRITE: u8 = 1;
const PACKETS: u8 = 2;
const VALUE: u8 = 3;
const ADD: u8 = 4;
const READ: u8 = 5;
const DATA: u8 = 6;
const ACK: u8 = 7;
const REFUSAL: u8 = 8;

/// The peer's end of the stream.
#[derive(Default)]
struct ScriptedPeer {
    input: Cursor<Vec<u8>>,
    /// The most that one read or write moves.
    max_transfer: usize,
    is_not_reading: bool,
    /// What the agent has written. It is allocated up front, so that it does not count as the
    /// agent's memory.
    output: Vec<u8>,
    closed: bool,
}

impl ScriptedPeer {
    fn is_exhausted(&self) -> bool {
        self.closed || self.input.position() == self.input.get_ref().len() as u64
    }
}

impl Streams for ScriptedPeer {
    fn reaches(&self, peer: usize) -> bool {
        peer == PEER
    }

    fn readable(&mut self, peers: &mut Vec<usize>) {
        peers.push(PEER);
    }

    fn read(&mut self, _: usize, to: &mut [IoSliceMut]) -> Result<usize, ErrorStatus> {
        let mut input = (&mut self.input).take(self.max_transfer as u64);
        Ok(to.iter_mut().map(|slice| input.read(slice).unwrap()).sum())
    }

    fn write(&mut self, _: usize, from: &[IoSlice]) -> usize {
        let mut left = if self.is_not_reading { 0 } else { self.max_transfer.max(500) };
        let take = |slice: &IoSlice| {
            let len = slice.len().min(left);
            let kept = len.min(self.output.capacity() - self.output.len());
            self.output.extend(&slice[..kept]);
            left -= len;
            len
        };
        from.iter().map(take).sum()
    }

    fn close(&mut self, _: usize) {
        self.closed = true;
    }

    fn is_flushed(&self) -> bool {
        true
    }
}

fn header(kind: u8, channel: usize, at: Place, len: u32, operand: u64) -> Vec<u8> {
    let first = u64::from(kind) | (channel as u64) << 16 | u64::from(at.slot) << 32;
    bytemuck::bytes_of(&[first, u64::from(EPOCH) | u64::from(len) << 32, at.offset, operand]).into()
}

/// A range that mostly touches an end of its window, and now and then is just outside.
fn range(case: &mut Case, lens: &[u32], in_words: bool) -> (Place, u32) {
    let slot = case.random.usize(..if in_words { 2 } else { WINDOWS.len() });
    let len = case.pick(lens).min(WINDOWS[slot].0 as u32) & if in_words { !7 } else { !0 };
    let last = WINDOWS[slot].0 - u64::from(len);
    let offset = match case.one_in(24) {
        true => case.pick(&[last + 1, last + 8, u64::MAX, u64::MAX - 7]),
        false => case.pick(&[0, (last / 2) & !7, last]),
    };
    (Place { slot: slot as u32, offset }, len)
}

const LENS: [u32; 8] = [0, 1, 8, 13, 64, 1001, 4096, 20_000];

/// The header and payload of a request.
fn request(case: &mut Case) -> (Vec<u8>, u32) {
    let kind = case.pick(&[WRITE, PACKETS, VALUE, ADD, READ]);
    let (at, len) = match kind {
        VALUE => range(case, &[0, 1, 2, 3, 4, 8], false),
        ADD => range(case, &[8], true),
        _ => range(case, &LENS, kind == PACKETS),
    };
    let operand = if matches!(kind, VALUE | ADD) { case.boundary() } else { len.into() };
    let header = header(kind, case.random.usize(..CHANNELS), at, len, operand);
    (header, if matches!(kind, WRITE | PACKETS) { len } else { 0 })
}

/// Gives the agent a request of its own, and returns an answer to it.
fn answer(case: &mut Case, agent: &mut Agent<ScriptedPeer>, updates: &mut [u64]) -> (Vec<u8>, u32) {
    let channel = case.random.usize(..CHANNELS);
    let (at, len) = range(case, &LENS[1..], false);
    let lane = LaneId { channel: channel as u32, peer: PEER as u32 };
    let id = RequestId(0);
    let nowhere = Place::default();
    if case.one_in(12) {
        (header(REFUSAL, channel, nowhere, 0, updates[channel]), 0)
    } else if case.one_in(2) {
        agent.push(lane, id, Work::Read { from: at, to: at, len });
        (header(DATA, channel, nowhere, len, 0), len)
    } else {
        agent.push(lane, id, Work::Write { from: at, to: at, len });
        updates[channel] += 1;
        (header(ACK, channel, nowhere, 0, updates[channel]), 0)
    }
}

fn stream(case: &mut Case, agent: &mut Agent<ScriptedPeer>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut updates = [0; CHANNELS];
    for _ in 0..case.random.usize(1..24) {
        let (header, payload) =
            if case.one_in(4) { answer(case, agent, &mut updates) } else { request(case) };
        let mut frame = case.mutate_one_in(8, &header);
        frame.resize(frame.len() + payload as usize, 0x11);
        // Far more than a lane has credit for.
        let copies = if payload <= 8 && case.one_in(150) { 50_000 } else { 1 };
        bytes.extend(frame.repeat(copies));
    }
    case.mutate_one_in(8, &bytes)
}

/// Whether the agent has sent an acknowledgement or data.
fn has_served(mut output: &[u8]) -> bool {
    while let Some(header) = output.get(..32) {
        let len = u32::from_le_bytes(header[12..16].try_into().unwrap()) as usize;
        match header[0] {
            ACK | DATA => return true,
            WRITE => output = output.get(32 + len..).unwrap_or_default(),
            _ => output = &output[32..],
        }
    }
    false
}

#[test]
fn fuzz_staging_frames() {
    let target = Target { name: "staging frames", cost: 10, max_bytes: 1 << 20, least_percent: 50 };
    target.run(|case| {
        let windows = WINDOWS.map(|(len, skew, memory)| Guarded::new(len, skew, memory));
        let gpu = FakeGpu::default();
        let script =
            ScriptedPeer { output: Vec::with_capacity(100 << 10), ..ScriptedPeer::default() };
        let mut agent = Agent::new(script, (0, 2), CHANNELS, Some(gpu.inbox.clone())).unwrap();
        agent.take_buffers(|| Buffers::new(&gpu, false).ok());
        for (slot, Guarded { window, .. }) in (0..).zip(&windows) {
            let window = Window { memory: window.clone(), epochs: [EPOCH; 2].into() };
            agent.set_window(slot, Some(window));
        }
        let input = stream(case, &mut agent);
        // A stray read shows only as a run of guard bytes that the peer did not send itself.
        let has_guard = |bytes: &[u8]| bytes.windows(4).any(|run| run == [GUARD; 4]);
        let script = agent.streams_mut();
        script.max_transfer = case.pick(&[7, 33, 1000, 5000, usize::MAX]).max(input.len() / 2000);
        script.input = Cursor::new(input);
        script.is_not_reading = case.one_in(4);
        gpu.controls.paused.store(case.one_in(4), Relaxed);
        let abandon_at = case.one_in(8).then(|| case.random.usize(..10));

        case.measure(|| {
            let mut completions = Vec::new();
            agent.submit();
            for step in 0.. {
                assert!(step < 1_000_000, "the agent is stuck");
                if abandon_at == Some(step) {
                    agent.abandon(LaneId { channel: 0, peer: PEER as u32 });
                }
                let before = agent.streams().input.position();
                gpu.step();
                let moved = agent.serve();
                agent.poll(&mut completions);
                // Once no more can pile up, the peer and the GPU catch up.
                if agent.streams().input.position() == before {
                    let was_not_reading = std::mem::take(&mut agent.streams_mut().is_not_reading);
                    let was_paused = gpu.controls.paused.swap(false, Relaxed);
                    if !(moved || was_not_reading || was_paused) && agent.streams().is_exhausted() {
                        break;
                    }
                }
            }
        });
        let ScriptedPeer { input, output, .. } = std::mem::take(agent.streams_mut());
        agent.streams_mut().max_transfer = usize::MAX;
        drop(agent);
        assert!(windows.iter().all(Guarded::is_intact), "a write went outside its window");
        assert!(!has_guard(&output) || has_guard(input.get_ref()), "a read went outside");
        has_served(&output) || windows.iter().any(Guarded::was_written)
    });
}
