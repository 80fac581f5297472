//! The latency of one word between two ranks, and the floor that the hardware sets for it.

use super::config;
use crate::part::{PartError, PartResult, Settings};
use crate::sample::Sample;
use gin_kernels::latency::ping_pong;
use gin_kernels::probe::{bare_crossings, mailbox};
use gin_kernels::stamp::pattern;
use gin_kernels::words::{fetch, relay, relay_packets};
use gin_rt::report::Timing;
use gin_rt::{Buffer, Communicator, Grid, Memory, Transport, Window};
use std::sync::atomic::{AtomicU64, Ordering};

const WARM_UP: usize = 1000;
const ROUNDS: usize = WARM_UP + 20_000;
const BULK_BYTES: usize = 1 << 20;

/// What rank 0 measured in one run: the name, the unit and the value of each quantity.
type Figures = Vec<(&'static str, &'static str, f64)>;

pub fn through_proxies(settings: &Settings) -> PartResult {
    repeat(settings, Transport::Shm, |comm| {
        let bare = floor(comm, false)?;
        let bare_writing = floor(comm, true)?;
        let (unloaded, _) = round_trip(comm, false)?;
        let (loaded, bulk_rate) = round_trip(comm, true)?;
        Ok(vec![
            ("bare.round_trip", "us", bare.p50_us),
            ("bare.round_trip_p99", "us", bare.p99_us),
            ("gin.proxy.round_trip", "us", unloaded.p50_us),
            ("gin.proxy.round_trip_p99", "us", unloaded.p99_us),
            ("bare.round_trip_writing", "us", bare_writing.p50_us),
            ("gin.proxy.round_trip_writing", "us", round_trip_writing(comm)?.p50_us),
            ("gin.proxy.round_trip_loaded", "us", loaded.p50_us),
            ("gin.proxy.bulk_beside", "GB/s", bulk_rate),
            ("bare.one_way", "us", bare.p50_us / 2.0),
            ("gin.proxy.get", "us", get(comm)?.p50_us),
        ])
    })
}

pub fn packets(settings: &Settings) -> PartResult {
    let samples = repeat(settings, Transport::Direct, |comm| {
        let inbox = comm.window(1)?;
        let times = comm.buffer(ROUNDS)?;
        let (peer, starts) = roles(comm);
        comm.run::<relay_packets>(Grid::new(1, 1), (peer, starts, &inbox, &times))?;
        Ok(vec![("gin.direct.packet_trip", "us", timing(&times)?.p50_us)])
    })?;
    Ok(samples
        .into_iter()
        .map(|sample| sample.with_bytes(8).with_note(config::AS_THREADS))
        .collect())
}

/// Calls `run` on two ranks, once for each repeat. Each time has new communicators, since latency
/// depends on where threads and memory land.
fn repeat(
    settings: &Settings,
    transport: Transport,
    run: impl Fn(&Communicator) -> Result<Figures, PartError> + Sync,
) -> PartResult {
    let config = config::for_threads(transport)?;
    let mut samples: Vec<Sample> = Vec::new();
    for _ in 0..settings.repeats {
        for (name, unit, value) in gin_rt::run_local(2, &config, &run)?.remove(0) {
            match samples.iter_mut().find(|sample| sample.name == name) {
                Some(sample) => sample.runs.push(value),
                None => samples.push(Sample::new(name, unit, [value])),
            }
        }
    }
    Ok(samples)
}

/// The peer, and whether this rank starts.
fn roles(comm: &Communicator) -> (usize, u32) {
    (1 - comm.rank(), u32::from(comm.rank() == 0))
}

/// Summarises the nanoseconds that a kernel recorded for each round.
fn timing(times: &Buffer<u64>) -> Result<Timing, PartError> {
    Ok(Timing::of_nanoseconds(&times.to_vec()?[WARM_UP..]))
}

/// Two host windows: one whose elements hold their own indices, and one of a single word that holds no
/// such index.
fn numbers_and_inbox(comm: &Communicator) -> Result<(Window<u64>, Window<u64>), PartError> {
    let numbers = comm.window_in(Memory::Host, ROUNDS)?;
    let inbox = comm.window_in(Memory::Host, 1)?;
    numbers.write(0, &Vec::from_iter(0..ROUNDS as u64))?;
    inbox.write(0, &[u64::MAX])?;
    comm.host_barrier()?;
    Ok((numbers, inbox))
}

/// A round trip with no library: rank 0's kernel raises a flag in pinned memory and its host thread
/// answers, twice. With `writes`, the kernel first writes the word that the host passes back.
fn floor(comm: &Communicator, writes: bool) -> Result<Timing, PartError> {
    let flags = comm.buffer_in::<u64>(Memory::Host, mailbox::LEN)?;
    let times = comm.buffer(ROUNDS)?;
    comm.host_barrier()?;
    if comm.rank() == 0 {
        // SAFETY: aligned words of live host memory, which both sides access as single words.
        let word = |index: usize| unsafe { AtomicU64::from_ptr(flags.as_ptr().add(index)) };
        let [request, answer, payload, source] =
            [mailbox::REQUEST, mailbox::ANSWER, mailbox::PAYLOAD, mailbox::SOURCE].map(word);
        let launch =
            comm.launch::<bare_crossings>(Grid::new(1, 1), (&flags, u32::from(writes), &times))?;
        for count in 1..=2 * ROUNDS as u64 {
            // Asking about the launch is slow, so it is done only after a long wait.
            while !(0..1_000_000).any(|_| request.load(Ordering::Acquire) == count)
                && !launch.is_finished()
            {}
            let data = if writes { source.load(Ordering::Relaxed) } else { count };
            payload.store(data, Ordering::Relaxed);
            answer.store(count, Ordering::Release);
        }
        launch.wait()?;
    }
    comm.host_barrier()?;
    timing(&times)
}

/// A put with a signal each way. If `is_loaded`, a second block streams large puts meanwhile, and the
/// second result is their GB/s.
fn round_trip(comm: &Communicator, is_loaded: bool) -> Result<(Timing, f64), PartError> {
    let (send, recv) = numbers_and_inbox(comm)?;
    let (peer, starts) = roles(comm);
    let bulk = comm.window_in::<u8>(Memory::Host, 2 * BULK_BYTES)?;
    let puts = comm.buffer(2)?;
    let data = |rank| Vec::from_iter((0..BULK_BYTES).map(|index| pattern(rank, index)));
    bulk.write(0, &data(comm.rank()))?;
    let times = comm.buffer(ROUNDS)?;
    let grid = Grid::new(1 + usize::from(is_loaded), 1);
    comm.host_barrier()?;
    comm.run::<relay>(grid, (peer, starts, &send, &recv, &bulk, &puts, &times))?;
    comm.host_barrier()?;
    if is_loaded && bulk.to_vec()?[BULK_BYTES..] != data(peer) {
        return Err(PartError::Failed("the bulk data arrived wrong".into()));
    }
    let nanoseconds = times.to_vec()?.iter().sum::<u64>();
    Ok((timing(&times)?, puts.to_vec()?[0] as f64 * BULK_BYTES as f64 / nanoseconds as f64))
}

/// A round trip in which each side first writes the word that it sends.
fn round_trip_writing(comm: &Communicator) -> Result<Timing, PartError> {
    let window = || comm.window_in::<u8>(Memory::Host, 8);
    let send = window()?;
    let recv = window()?;
    let (peer, starts) = roles(comm);
    let times = comm.buffer(ROUNDS)?;
    let wrong = comm.buffer(1)?;
    comm.host_barrier()?;
    comm.run::<ping_pong>(Grid::new(1, 1), (peer, starts, &send, &recv, 1, &times, &wrong))?;
    if wrong.to_vec()? != [0] {
        return Err(PartError::Failed("a word arrived wrong".into()));
    }
    timing(&times)
}

/// A get, its flush, and a read of the word.
fn get(comm: &Communicator) -> Result<Timing, PartError> {
    let (source, recv) = numbers_and_inbox(comm)?;
    let times = comm.buffer(ROUNDS)?;
    comm.host_barrier()?;
    if comm.rank() == 0 {
        comm.run::<fetch>(Grid::new(1, 1), (1, &source, &recv, &times))?;
    }
    comm.host_barrier()?;
    timing(&times)
}
