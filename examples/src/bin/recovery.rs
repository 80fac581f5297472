//! Ranks fit a line by gradient descent, and one of them dies halfway. The others shrink their
//! communicator, agree on the last step that all of them finished, and take over its work from there.
//!
//! When the ranks are threads, that rank only aborts. Under `gin run -n 4 --min-ranks 3`, its process exits.

use gin_example_kernels::recovery::gradient;
use gin_rt::collectives::{ReduceOp, Standard, StandardOptions};
use gin_rt::{Communicator, Grid, Job, Result};

const POINTS: usize = 1000;
const STEPS: usize = 40;
const LEARNING_RATE: f64 = 0.5 / POINTS as f64;

/// A slope and an intercept.
type Line = [f64; 2];

fn main() -> Result<()> {
    gin_examples::run(4, rank_main)
}

fn rank_main(comm: &Communicator) -> Result<()> {
    // The checkpoints: the line at the start and after each step. A real job would keep only the last two.
    let mut history = vec![[0.0; 2]];
    if comm.rank() == 1 {
        descend(comm, &mut history, STEPS / 2)?;
        die(comm);
        return Ok(());
    }
    descend_with_recovery(comm, &mut history)?;

    let line = history[STEPS];
    let expected = descend_on_host();
    let error = (line[0] - expected[0]).abs() + (line[1] - expected[1]).abs();
    assert!(error < 1e-9, "the line is {line:?}, and should be {expected:?}");
    println!("rank {} got the right line, y = {:.4} x + {:.4}", comm.rank(), line[0], line[1]);
    Ok(())
}

/// Takes all the steps, however many other ranks fail.
fn descend_with_recovery(comm: &Communicator, history: &mut Vec<Line>) -> Result<()> {
    // The barrier keeps a rank from exiting while the others may still need it to recover.
    let outcome = descend(comm, history, STEPS).and_then(|()| comm.host_barrier());
    let Err(error) = outcome else { return Ok(()) };
    if comm.failed_ranks().is_empty() {
        // No rank has failed, so a smaller communicator would not help.
        return Err(error);
    }
    let comm = comm.shrink()?;

    // Some ranks may have finished the step that failed on the others. All go back to the shortest history.
    for bytes in comm.host_allgather(&history.len().to_le_bytes())? {
        let len = usize::from_le_bytes(bytes.try_into().expect("each rank gave a usize"));
        history.truncate(len);
    }
    if comm.rank() == 0 {
        let survivors = &comm.placement().former_ranks;
        println!("{error}\nranks {survivors:?} go on from step {}", history.len() - 1);
    }
    descend_with_recovery(&comm, history)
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
        history.push([line[0] - LEARNING_RATE * sums[0], line[1] - LEARNING_RATE * sums[1]]);
    }
    Ok(())
}

/// Makes this rank fail, as far as its peers can tell.
fn die(comm: &Communicator) {
    if Job::is_in_env() {
        std::process::exit(1);
    }
    comm.monitor().abort();
}

/// Points near y = 3x + 2.
fn points() -> Vec<[f64; 2]> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut points = Vec::new();
    for _ in 0..POINTS {
        let x = 2.0 * random.f64() - 1.0;
        points.push([x, 3.0 * x + 1.5 + random.f64()]);
    }
    points
}

/// The reference: the same descent, on the host alone.
fn descend_on_host() -> Line {
    let points = points();
    let mut line = [0.0; 2];
    for _ in 0..STEPS {
        let [slope, intercept] = line;
        for &[x, y] in &points {
            let error = slope * x + intercept - y;
            line[0] -= LEARNING_RATE * error * x;
            line[1] -= LEARNING_RATE * error;
        }
    }
    line
}
