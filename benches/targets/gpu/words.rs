//! The latency of one word between two ranks, and the floor under it.

use crate::sample::{Bench, Sample, Samples, Stop};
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

/// What rank 0 measured in one run: names, and microseconds or the like.
type Figures = Vec<(&'static str, &'static str, f64)>;

pub fn through_proxies(bench: &Bench) -> Samples {
    repeat(bench, Transport::Shm, |comm| {
        let ([floor, floor_p99], [writing_floor, _]) = (floor(comm, false)?, floor(comm, true)?);
        let ([p50, p99], _) = trip(comm, false)?;
        let ([loaded, _], bulk) = trip(comm, true)?;
        Ok(vec![
            ("bare.round_trip", "us", floor),
            ("bare.round_trip_p99", "us", floor_p99),
            ("gin.proxy.round_trip", "us", p50),
            ("gin.proxy.round_trip_p99", "us", p99),
            ("bare.round_trip_writing", "us", writing_floor),
            ("gin.proxy.round_trip_writing", "us", writing_trip(comm)?[0]),
            ("gin.proxy.round_trip_loaded", "us", loaded),
            ("gin.proxy.bulk_beside", "GB/s", bulk),
            ("bare.one_way", "us", floor / 2.0),
            ("gin.proxy.get", "us", get(comm)?[0]),
        ])
    })
}

pub fn packets(bench: &Bench) -> Samples {
    let samples = repeat(bench, Transport::Direct, |comm| {
        let inbox = comm.window(1)?;
        let times = comm.buffer(ROUNDS)?;
        let (peer, serves) = roles(comm);
        comm.run::<relay_packets>(Grid::new(1, 1), (peer, serves, &inbox, &times))?;
        Ok(vec![("gin.direct.packet_trip", "us", percentiles(&times)?[0])])
    })?;
    Ok(samples.into_iter().map(|sample| sample.of_bytes(8).noting(super::AS_THREADS)).collect())
}

/// Each run has new communicators, since latency depends on where threads and memory land.
fn repeat(
    bench: &Bench,
    transport: Transport,
    run: impl Fn(&Communicator) -> Result<Figures, Stop> + Sync,
) -> Samples {
    let config = super::config(transport)?;
    let runs = (0..bench.repeats).map(|_| Ok(gin_rt::run_local(2, &config, &run)?.remove(0)));
    let runs: Vec<Figures> = runs.collect::<Result<_, Stop>>()?;
    let sample = |(index, &(name, unit, _))| {
        Sample::new(
            name,
            unit,
            runs.iter().map(|run: &Figures| run.get(index).map_or(0.0, |it: &(_, _, f64)| it.2)),
        )
    };
    Ok(runs[0].iter().enumerate().map(sample).collect())
}

/// The peer, and whether this rank starts.
fn roles(comm: &Communicator) -> (usize, u32) {
    (1 - comm.rank(), u32::from(comm.rank() == 0))
}

/// The median and the 99th percentile, in microseconds.
fn percentiles(times: &Buffer<u64>) -> Result<[f64; 2], Stop> {
    let timing = Timing::of_nanoseconds(&times.to_vec()?[WARM_UP..]);
    Ok([timing.p50_us, timing.p99_us])
}

/// A host window whose elements hold their indices, and one of a single word that holds none of them.
fn numbers_and_inbox(comm: &Communicator) -> Result<(Window<u64>, Window<u64>), Stop> {
    let numbers = comm.window_in(Memory::Host, ROUNDS)?;
    let inbox = comm.window_in(Memory::Host, 1)?;
    numbers.write(0, &Vec::from_iter(0..ROUNDS as u64))?;
    inbox.write(0, &[u64::MAX])?;
    comm.host_barrier()?;
    Ok((numbers, inbox))
}

/// Rank 0's host thread answers its kernel's flags.
fn floor(comm: &Communicator, writes: bool) -> Result<[f64; 2], Stop> {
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
    percentiles(&times)
}

/// Also returns the GB/s that this rank streamed meanwhile.
fn trip(comm: &Communicator, is_loaded: bool) -> Result<([f64; 2], f64), Stop> {
    let (send, recv) = numbers_and_inbox(comm)?;
    let (peer, serves) = roles(comm);
    let bulk = comm.window_in::<u8>(Memory::Host, 2 * BULK_BYTES)?;
    let puts = comm.buffer(2)?;
    let data = |rank| Vec::from_iter((0..BULK_BYTES).map(|index| pattern(rank, index)));
    bulk.write(0, &data(comm.rank()))?;
    let times = comm.buffer(ROUNDS)?;
    let grid = Grid::new(1 + usize::from(is_loaded), 1);
    comm.host_barrier()?;
    comm.run::<relay>(grid, (peer, serves, &send, &recv, &bulk, &puts, &times))?;
    comm.host_barrier()?;
    if is_loaded && bulk.to_vec()?[BULK_BYTES..] != data(peer) {
        return Err(Stop::Failed("the bulk data arrived wrong".into()));
    }
    let nanoseconds = times.to_vec()?.iter().sum::<u64>();
    Ok((percentiles(&times)?, puts.to_vec()?[0] as f64 * BULK_BYTES as f64 / nanoseconds as f64))
}

fn writing_trip(comm: &Communicator) -> Result<[f64; 2], Stop> {
    let window = || comm.window_in::<u8>(Memory::Host, 8);
    let send = window()?;
    let recv = window()?;
    let (peer, serves) = roles(comm);
    let times = comm.buffer(ROUNDS)?;
    let wrong = comm.buffer(1)?;
    comm.host_barrier()?;
    comm.run::<ping_pong>(Grid::new(1, 1), (peer, serves, &send, &recv, 1, &times, &wrong))?;
    if wrong.to_vec()? != [0] {
        return Err(Stop::Failed("a word arrived wrong".into()));
    }
    percentiles(&times)
}

fn get(comm: &Communicator) -> Result<[f64; 2], Stop> {
    let (source, recv) = numbers_and_inbox(comm)?;
    let times = comm.buffer(ROUNDS)?;
    comm.host_barrier()?;
    if comm.rank() == 0 {
        comm.run::<fetch>(Grid::new(1, 1), (1, &source, &recv, &times))?;
    }
    comm.host_barrier()?;
    percentiles(&times)
}
