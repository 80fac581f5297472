//! The rows that a MoE dispatch writes from one rank to another. One GPU hides their cost, so they are counted
//! instead of timed. The count is the same on every backend.

use crate::part::{PartError, PartResult, Settings};
use crate::sample::Sample;
use gin_rt::collectives::{Moe, MoeOptions};
use gin_rt::device::Bf16;
use gin_rt::{Backend, Communicator, Config, Transport};

const RANKS: usize = 8;
const TOKENS: usize = 128;
const HIDDEN: usize = 16;
const TOPK: usize = 8;
const EXPERTS: usize = 256;

pub fn measure(_: &Settings) -> PartResult {
    // The experts of each token of each rank. Rank 0 has no tokens, so all its rows come from the others.
    let mut random = fastrand::Rng::with_seed(1);
    let mut ids = vec![Vec::new(); RANKS];
    for own in &mut ids[1..] {
        for _ in 0..TOKENS {
            own.extend(random.choose_multiple(0..EXPERTS as i32, TOPK));
        }
    }
    let is_on_rank_0 = |id: &i32| (*id as usize) < EXPERTS / RANKS;
    let tokens = ids.iter().flat_map(|own| own.chunks(TOPK));
    let least = tokens.filter(|experts| experts.iter().any(is_on_rank_0)).count();
    let choices = ids.iter().flatten().filter(|id| is_on_rank_0(id)).count();

    let mut samples = vec![Sample::new("bare.moe.crossings", "rows", [least as f64])];
    let config = Config::default().backend(Backend::Cpu).transport(Transport::Direct);
    for (name, cross_once) in [("gin.moe.crossings.once", true), ("gin.moe.crossings", false)] {
        let count = |comm: &Communicator| filled_rows(comm, &ids[comm.rank()], cross_once);
        let [crossed, received] = gin_rt::run_local(RANKS, &config, count)?[0];
        if received != choices {
            return Err(PartError::Failed(format!("{received} of {choices} rows arrived")));
        }
        samples.push(Sample::new(name, "rows", [crossed as f64]));
    }
    Ok(samples)
}

/// This rank's rows that hold a token after the first half of a dispatch, when only senders have written, and
/// after the second half.
fn filled_rows(comm: &Communicator, ids: &[i32], cross_once: bool) -> gin_rt::Result<[usize; 2]> {
    let options = MoeOptions::decode().tokens(TOKENS).hidden(HIDDEN).topk(TOPK).experts(EXPERTS);
    let moe = Moe::<Bf16>::new(comm, &comm.world()?, &options.cross_once(cross_once))?;
    let one = Bf16::from_f32(1.0);
    let tokens = comm.buffer_from(&[one; TOKENS * HIDDEN])?;
    let id_buffer = comm.buffer(TOKENS * TOPK)?;
    id_buffer.write(0, ids)?;
    let count = || {
        comm.stream().synchronize()?;
        comm.host_barrier()?;
        let rows = moe.received().to_vec()?;
        let is_filled = |row: &&[Bf16]| row.iter().all(|value| value.to_bits() == one.to_bits());
        Ok::<_, gin_rt::Error>(rows.chunks(HIDDEN).filter(is_filled).count())
    };
    let sent = moe.dispatch_send(comm.stream(), &tokens, &id_buffer, ids.len() / TOPK)?;
    let crossed = count()?;
    let _dispatched = moe.dispatch_receive(comm.stream(), &sent)?;
    Ok([crossed, count()?])
}
