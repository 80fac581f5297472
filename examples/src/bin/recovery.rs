//! Ranks fit a line by gradient descent, and one of them dies on the way. The others shrink their
//! communicator, agree on the last step that all of them finished, and share its work from there.
//!
//! As a thread, that rank only aborts. Under `gin run -n 4 --min-ranks 3`, its process really ends.

use gin_example_kernels::recovery::gradient;
use gin_rt::collectives::{ReduceOp, Standard, StandardOptions};
use gin_rt::{Communicator, Grid, Job, Result};

const POINTS: usize = 1000;
const STEPS: usize = 40;
const RATE: f64 = 0.5 / POINTS as f64;

/// A slope and an intercept.
type Line = [f64; 2];

fn main() -> Result<()> {
    gin_examples::run(4, |comm| {
        // The line at the start and after each step. A real job would keep only the last two.
        let mut history = vec![[0.0; 2]];
        if comm.rank() == 1 {
            descend(comm, &mut history, STEPS / 2)?;
            return die(comm);
        }
        survive(comm, &mut history)?;

        let line = history[STEPS];
        let expected = descend_alone();
        assert!((0..2).all(|at| (line[at] - expected[at]).abs() < 1e-9), "{line:?}, {expected:?}");
        println!("rank {} got the right line, y = {:.4} x + {:.4}", comm.rank(), line[0], line[1]);
        Ok(())
    })
}

/// Takes all the steps, however many other ranks fail.
fn survive(comm: &Communicator, history: &mut Vec<Line>) -> Result<()> {
    let error = match descend(comm, history, STEPS).and_then(|()| comm.host_barrier()) {
        Err(error) if !comm.failed_ranks().is_empty() => error,
        outcome => return outcome,
    };
    let comm = comm.shrink()?;

    // Some ranks may have finished the step that failed on the others.
    let lens = comm.host_allgather(&history.len().to_le_bytes())?;
    for len in lens {
        history.truncate(usize::from_le_bytes(len.try_into().expect("each rank gave a usize")));
    }
    if comm.rank() == 0 {
        let survivors = &comm.placement().former_ranks;
        println!("{error}\nranks {survivors:?} go on from step {}", history.len() - 1);
    }
    survive(&comm, history)
}

/// Extends `history` to `steps` steps, with the points divided among the ranks of `comm`.
fn descend(comm: &Communicator, history: &mut Vec<Line>, steps: usize) -> Result<()> {
    let plan = Standard::new(comm, &comm.world()?, &StandardOptions::default())?;
    let points = comm.buffer_from(&points())?;
    let sums = comm.buffer::<f64>(2)?;
    let stream = comm.stream();
    for step in history.len() - 1..steps {
        let line = history[step];
        stream.launch::<gradient>(Grid::new(1, 64), (&points, line, &sums))?;
        plan.all_reduce(stream, &sums, &sums, 2, ReduceOp::Sum)?;
        stream.synchronize()?;
        let sums = sums.to_vec()?;
        history.push([line[0] - RATE * sums[0], line[1] - RATE * sums[1]]);
    }
    Ok(())
}

fn die(comm: &Communicator) -> Result<()> {
    if Job::is_in_env() {
        std::process::exit(1);
    }
    comm.monitor().abort();
    Ok(())
}

/// Points near y = 3x + 2.
fn points() -> Vec<[f64; 2]> {
    let mut random = fastrand::Rng::with_seed(1);
    let point = |_| {
        let x = 2.0 * random.f64() - 1.0;
        [x, 3.0 * x + 1.5 + random.f64()]
    };
    (0..POINTS).map(point).collect()
}

fn descend_alone() -> Line {
    let points = points();
    (0..STEPS).fold([0.0; 2], |[slope, intercept], _| {
        points.iter().fold([slope, intercept], |next, &[x, y]| {
            let error = slope * x + intercept - y;
            [next[0] - RATE * error * x, next[1] - RATE * error]
        })
    })
}
