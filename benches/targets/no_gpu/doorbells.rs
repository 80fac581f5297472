//! Counts the doorbells, completions and heap allocations of a stream of 8-byte puts over real
//! verbs.

use super::guest;
use super::spy::{self, Counts};
use crate::part::{PartError, PartResult, Settings};
use crate::sample::Sample;
use gin_kernels::stream::{receive_rounds, send_rounds};
use gin_rt::{Communicator, Config, Grid, Job, Memory, Setup, Transport, Window};

/// Enough to go twice round the ring, and many times round the send queue.
const PUTS: usize = 16_384;
const BYTES: usize = 8;

pub fn measure(settings: &Settings) -> PartResult {
    guest::measure(settings, "doorbells", count)
}

fn count(settings: &Settings) -> PartResult {
    spy::install().map_err(gin_rt::Error::from)?;
    let config = Config::default().transport(Transport::Verbs);
    let connect = |_, setup: Setup| Rank::new(setup.connect()?);
    let setups = Job::local(2)?.iter().map(|job| Setup::new(job, &config)).collect();
    let ranks = gin_host::run_setups(setups, connect)?;
    // The first stream sizes the lane's backlog.
    let streams =
        (1..=1 + settings.repeats as u64).map(|round| stream(&ranks[0], &ranks[1], round));
    let streams = &streams.collect::<Result<Vec<_>, _>>()?[1..];
    let per_16 = |count: u64| 16.0 * count as f64 / PUTS as f64;
    Ok(vec![
        Sample::new(
            "gin.verbs.doorbells",
            "",
            streams.iter().map(|counts| per_16(counts.doorbells)),
        ),
        Sample::new(
            "gin.verbs.completions",
            "",
            streams.iter().map(|counts| per_16(counts.completions)),
        ),
        // A median would hide one.
        Sample::new(
            "gin.verbs.allocations",
            "",
            [streams.iter().map(Counts::allocations).sum::<u64>() as f64],
        ),
    ])
}

/// One rank's communicator and windows.
struct Rank {
    send: Window<u8>,
    recv: Window<u8>,
    comm: Communicator,
}

impl Rank {
    fn new(comm: Communicator) -> gin_rt::Result<Self> {
        let window = || comm.window_in(Memory::Host, PUTS * BYTES);
        Ok(Self { send: window()?, recv: window()?, comm })
    }
}

/// Runs one stream of puts and checks its data. Each put writes `round` to a word of its own. The
/// counts include three signals.
fn stream(sender: &Rank, receiver: &Rank, round: u64) -> Result<Counts, PartError> {
    let time = sender.comm.buffer(1)?;
    let wrong = receiver.comm.buffer(1)?;
    let shape = [PUTS, BYTES, 1];
    spy::take();
    let arguments = (0, &receiver.recv, shape, round, 1, &wrong);
    let receiving = receiver.comm.launch::<receive_rounds>(Grid::new(1, 1), arguments)?;
    let arguments = (1, &sender.send, &sender.recv, shape, round, &time);
    sender.comm.run::<send_rounds>(Grid::new(2, 64), arguments)?;
    receiving.wait()?;
    let counts = spy::take();
    let arrived = receiver.recv.to_vec()? == round.to_le_bytes().repeat(PUTS);
    if !arrived || wrong.to_vec()? != [0] || counts.writes != PUTS as u64 {
        return Err(PartError::Failed(format!(
            "wrong data, after {} of {PUTS} writes",
            counts.writes
        )));
    }
    Ok(counts)
}
