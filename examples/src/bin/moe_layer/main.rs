//! A whole mixture-of-experts layer: gating, dispatch, the experts' two matrix products, and combine.
//! The application owns the tensors and the stream, and the host waits only at the end.

mod framework;
mod model;

use framework::Framework;
use gin_example_kernels::moe_layer::{gate, grouped_linear};
use gin_rt::collectives::{Moe, MoeOptions};
use gin_rt::device::Bf16;
use gin_rt::{Communicator, Grid, Result};
use model::{EXPERTS, HIDDEN, INNER, TOKENS};

fn main() -> Result<()> {
    gin_examples::run(4, rank_main)
}

fn rank_main(comm: &Communicator) -> Result<()> {
    let app = Framework::new(comm)?;
    let options = MoeOptions::decode().tokens(TOKENS).hidden(HIDDEN).topk(2).experts(EXPERTS);
    let moe = Moe::<Bf16>::new(comm, &comm.world()?, &options)?;

    let router = app.tensor(&model::router())?;
    // A rank holds the matrices of its own experts only.
    let up: Vec<_> = moe.local_experts().flat_map(model::up).collect();
    let up = app.tensor(&up)?;
    let down: Vec<_> = moe.local_experts().flat_map(model::down).collect();
    let down = app.tensor(&down)?;
    let tokens = app.tensor(&model::tokens(comm.rank()))?;
    let ids = app.zeros(2 * TOKENS)?;
    let weights = app.zeros(2 * TOKENS)?;
    let inner = app.zeros(moe.rows() * INNER)?;
    let result = app.zeros(TOKENS * HIDDEN)?;
    // An allocation can block behind another rank's kernel in the same process. So all ranks finish
    // allocating before any launches a kernel that waits for them.
    comm.host_barrier()?;

    let stream = &app.stream;
    let grid = Grid::new(2, 64);
    let linear = |to, from, matrices, shape: [usize; 2], silu: bool| {
        let args = (to, from, matrices, shape, u32::from(silu), moe.offsets(), moe.counts());
        stream.launch::<grouped_linear>(grid, args)
    };
    stream.launch::<gate>(grid, (&tokens, &router, HIDDEN, &ids, &weights))?;
    let dispatched = moe.dispatch(stream, &tokens, &ids, TOKENS)?;
    linear(&inner, moe.received(), &up, [HIDDEN, INNER], true)?;
    // Writing to `moe.outputs()` saves the combine a copy.
    linear(moe.outputs(), &inner, &down, [INNER, HIDDEN], false)?;
    moe.combine(stream, moe.outputs(), &weights, &dispatched, &result)?;
    stream.synchronize()?;

    let mut expected = Vec::new();
    for token in model::tokens(comm.rank()).chunks(HIDDEN) {
        expected.extend(model::layer(token));
    }
    let error = model::relative_error(&result.to_vec()?, &expected);
    assert!(error < 0.02, "the error of {error} is more than BF16's rounding explains");
    let rank = comm.rank();
    let experts = moe.local_experts();
    let counts = moe.counts().to_vec()?;
    println!("rank {rank}: experts {experts:?} got {counts:?} tokens; the error is {error:.4}");
    comm.host_barrier()
}
