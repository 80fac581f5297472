//! Failures at moments that the public calls cannot arrange.

use super::halves::Halves;
use super::inputs::DispatchInput;
use super::launches::Launcher;
use crate::{MoeOptions, UntypedMoe};
use gin_device::{Bf16, Fault, Gin, Signal, Window, kernel};
use gin_host::{Communicator, Config, DataType, Error, Grid, Result};
use gin_moe_kernels::counts::list_words;
use gin_moe_kernels::messages::message;
use std::sync::Barrier;

/// Queues a dispatch of `count` tokens for expert 1 whose kernel faults as it reads them.
fn dispatch_missing_tokens(comm: &Communicator, moe: &UntypedMoe, count: usize) -> Result<()> {
    let ids = comm.buffer_from(&vec![1; count])?;
    let input = DispatchInput { ids: &ids, ..moe.no_input(count) };
    Launcher { moe, stream: comm.stream() }.dispatch(Halves::Both, input)
}

#[kernel]
fn put_list(gin: Gin, staging: Window<u8>, signals: Signal, put: [usize; 3]) -> Result<(), Fault> {
    let [rank, to, from] = put;
    let to = staging.slice(to..to + 8)?;
    let from = staging.slice(from..from + 8)?;
    gin.put_signal(gin.thread(), rank, to, from, signals.at(message::COUNTS.into()))
}

/// Tells a remote `rank` of that many `tokens` in the first round, with no dispatch.
fn send_count(comm: &Communicator, moe: &UntypedMoe, rank: usize, tokens: u32) -> Result<()> {
    let list_bytes = 4 * list_words(1);
    let from = moe.shape.counts_out.start + rank * list_bytes;
    let to = moe.shape.counts_in.start + (comm.world_size() + comm.rank()) * list_bytes;
    moe.staging.write(from, bytemuck::cast_slice(&[0, tokens]))?;
    let args = (&moe.staging, &moe.signals, [rank, to, from]);
    comm.stream().launch::<put_list>(Grid::new(1, 1), args)?;
    comm.stream().synchronize()
}

/// Ranks 0 and 1 are a node, and rank 0 forwards for rank 2. Each has one expert.
fn on_two_nodes<T: Send>(body: impl Fn(&Communicator, &UntypedMoe) -> Result<T> + Sync) -> Vec<T> {
    let options = MoeOptions::prefill().tokens(1).hidden(8).topk(1).experts(3).mask_failures(true);
    let end = Barrier::new(3);
    let outcomes = gin_host::run_local(3, &Config::default().pretend_node_size(2), |comm| {
        let moe = UntypedMoe::new(comm, &comm.world()?, &options, DataType::Bf16)?;
        let outcome = body(comm, &moe);
        end.wait();
        outcome
    });
    outcomes.unwrap()
}

#[test]
fn no_peer_is_told_of_tokens_whose_kernel_faulted() {
    let culprits = gin_host::run_local(2, &Config::default(), |comm| {
        let options = MoeOptions::decode().tokens(2).hidden(8).topk(1).experts(2);
        let moe = UntypedMoe::new(comm, &comm.world()?, &options, DataType::Bf16)?;
        let tokens = comm.buffer::<Bf16>(16)?;
        let ids = comm.buffer::<i32>(2)?;
        if comm.rank() == 0 {
            moe.dispatch(comm.stream(), &tokens, &ids, 2)?;
        } else {
            dispatch_missing_tokens(comm, &moe, 2)?;
        }
        Ok::<_, Error>(comm.stream().synchronize().err().map(|error| error.culprit()))
    });
    assert_eq!(culprits.unwrap(), [Some(Some(1)), Some(None)]);
}

/// Rank 2's token reaches its forwarder. But rank 1, which has the expert, finds rank 2 failed before it has that
/// rank's counts.
#[test]
fn a_forwarder_passes_on_no_token_that_its_expert_has_not_counted() {
    let counts = on_two_nodes(|comm, moe| {
        let stream = comm.stream();
        let tokens = comm.buffer::<Bf16>(8)?;
        let ids = comm.buffer_from(&[1])?;
        if comm.rank() == 1 {
            send_count(comm, moe, 2, 0)?;
            while comm.failed_ranks().is_empty() {
                std::thread::yield_now();
            }
        }
        let sent = moe.dispatch_send(stream, &tokens, &ids, usize::from(comm.rank() != 1))?;
        if comm.rank() != 2 {
            moe.dispatch_receive(stream, &sent)?;
        }
        stream.synchronize()?;
        let counts = moe.counts().to_vec();
        if comm.rank() == 2 {
            comm.monitor().abort();
        }
        counts
    });
    assert_eq!(counts[1], [1]);
}

/// Rank 2 sends its counts and then fails. Only its forwarder waits for it again. So rank 1, which has set a row
/// aside for it, has masked nobody.
#[test]
fn an_ordered_row_that_never_comes_is_not_counted() {
    let has_counts = Barrier::new(3);
    let counts = on_two_nodes(|comm, moe| {
        let stream = comm.stream();
        let tokens = comm.buffer::<Bf16>(8)?;
        let ids = comm.buffer_from(&[1])?;
        let mut sent = None;
        if comm.rank() == 2 {
            send_count(comm, moe, 0, 0)?;
            send_count(comm, moe, 1, 1)?;
        } else {
            sent = Some(moe.dispatch_send(stream, &tokens, &ids, 1)?);
        }
        stream.synchronize()?;
        has_counts.wait();
        let Some(sent) = sent else {
            comm.monitor().abort();
            return Ok(Vec::new());
        };
        moe.dispatch_receive(stream, &sent)?;
        stream.synchronize()?;
        moe.counts().to_vec()
    });
    assert_eq!(counts[1], [2]);
}
