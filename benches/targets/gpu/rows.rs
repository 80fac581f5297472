//! Scattered puts of 7,168-byte rows, each by a warp, between GPU windows.

use super::config;
use crate::part::{PartError, PartResult, Settings};
use crate::sample::Sample;
use gin_kernels::probe::{scatter_rows, scattered};
use gin_kernels::stamp::pattern;
use gin_rt::{Grid, Transport};

const ROWS: usize = 2048;
const BYTES: usize = 7168;
/// The times that a launch sends all the rows.
const PASSES: usize = 8;

pub fn measure(settings: &Settings) -> PartResult {
    let mut samples = Vec::new();
    // `scale` turns rows a nanosecond into the unit.
    for (name, unit, scale, transport, blocks) in [
        ("gin.direct.rows.8", "GB/s", BYTES as f64, Transport::Direct, 8),
        ("gin.direct.rows.16", "GB/s", BYTES as f64, Transport::Direct, 16),
        ("gin.shm.rows", "M/s", 1e3, Transport::Shm, 8),
    ] {
        let rate = |nanoseconds| (ROWS * PASSES) as f64 * scale / nanoseconds as f64;
        let runs = time_launches(settings, transport, blocks)?.into_iter().map(rate);
        samples.push(Sample::new(name, unit, runs).with_bytes(BYTES).with_note(config::AS_THREADS));
    }
    Ok(samples)
}

/// Returns the nanoseconds of each run.
fn time_launches(
    settings: &Settings,
    transport: Transport,
    blocks: usize,
) -> Result<Vec<u64>, PartError> {
    let ranks = gin_rt::run_local(2, &config::for_threads(transport)?, |comm| {
        let send = comm.window::<u8>(ROWS * BYTES)?;
        let recv = comm.window::<u8>(ROWS * BYTES)?;
        let time = comm.buffer(1)?;
        let mut times = Vec::new();
        for run in 0..=settings.repeats {
            let data: Vec<_> = (0..ROWS * BYTES).map(|index| pattern(run, index)).collect();
            if comm.rank() == 0 {
                send.write(0, &data)?;
                let arguments = (1, &send, &recv, [ROWS, BYTES, PASSES], &time);
                comm.run::<scatter_rows>(Grid::new(blocks, 512), arguments)?;
                times.extend(time.to_vec()?);
            }
            comm.host_barrier()?;
            if comm.rank() == 1 {
                let got = recv.to_vec()?;
                let arrived = |(row, sent)| &got[scattered(row, ROWS) * BYTES..][..BYTES] == sent;
                if !data.chunks(BYTES).enumerate().all(arrived) {
                    return Err(PartError::Failed("a row arrived wrong".into()));
                }
            }
            comm.host_barrier()?;
        }
        // The passes write the same places, so the data alone would not show a lost one.
        let puts = ((1 + settings.repeats) * PASSES * ROWS) as u64;
        let proxied = comm.proxied();
        if transport == Transport::Shm
            && comm.rank() == 0
            && proxied.is_none_or(|[_, bytes]| bytes < puts * BYTES as u64)
        {
            return Err(PartError::Failed("the proxy did not move all the rows".into()));
        }
        Ok(times)
    })?;
    Ok(ranks[0][1..].to_vec()) // The first launch warms up.
}
