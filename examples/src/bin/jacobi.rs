//! Finds the steady temperature of a plate with one hot edge, by Jacobi iteration.
//!
//! Each rank owns a rectangle of the plate, and updates the rectangle's interior while its halo is in
//! transit. The host waits for the device only to test for convergence.

use gin_example_kernels::jacobi::{relax_edges, relax_interior};
use gin_rt::collectives::{Domain, Halo, HaloOptions, ReduceOp, Standard, StandardOptions};
use gin_rt::{Communicator, Grid, Result};

const WIDTH: usize = 24;
const HEIGHT: usize = 17;
const TOLERANCE: f32 = 2e-3;
const STEPS_PER_TEST: usize = 10;
const BLOCKS: usize = 2;

fn main() -> Result<()> {
    gin_examples::run(4, rank_main)
}

fn rank_main(comm: &Communicator) -> Result<()> {
    let ranks = comm.world_size();
    let team = comm.world()?;
    let stream = comm.stream();

    // Arrange the ranks in a grid that is as square as possible.
    let ranks_down = (1..=ranks.isqrt()).rfind(|parts| ranks.is_multiple_of(*parts)).unwrap_or(1);
    let domain =
        Domain::split([WIDTH, HEIGHT], [ranks / ranks_down, ranks_down], comm.rank())?.halo(1);
    let [left, top] = domain.origin();
    let size = domain.extent();
    assert!(size[0] >= 2 && size[1] >= 2, "the plate is too small for {ranks} ranks");

    let mut halo = Halo::structured(comm, &team, &domain, &HaloOptions::default().field::<f32>())?;
    let standard = Standard::new(comm, &team, &StandardOptions::default())?;
    let mut old = comm.window::<f32>(domain.len())?;
    let mut new = comm.window::<f32>(domain.len())?;
    // Each block reports the largest change that it made in the last step.
    let changes = comm.buffer::<f32>(BLOCKS)?;
    let grid = Grid::new(BLOCKS, 32);

    // An exchange does not write the halo outside the plate, so that can hold the fixed temperatures of the
    // edges: 1 at the top, and 0 elsewhere.
    if let Some(above) = domain.index([left as isize, -1]) {
        old.write(above, &vec![1.0; size[0]])?;
        new.write(above, &vec![1.0; size[0]])?;
    }

    let mut steps = 0;
    while steps == 0 || changes.to_vec()?.iter().any(|&change| change > TOLERANCE) {
        for _ in 0..STEPS_PER_TEST {
            // The interior needs no halo, so its update overlaps the exchange.
            let pending = halo.start(stream, &[&old])?;
            stream.launch::<relax_interior>(grid, (&new, &old, size, &changes))?;
            pending.wait(stream)?;
            stream.launch::<relax_edges>(grid, (&new, &old, size, &changes))?;
            std::mem::swap(&mut old, &mut new);
        }
        // All ranks must stop at the same step.
        standard.all_reduce(stream, &changes, &changes, BLOCKS, ReduceOp::Max)?;
        stream.synchronize()?;
        steps += STEPS_PER_TEST;
    }

    let temperature = old.to_vec()?;
    let (expected_steps, expected) = solve_on_host();
    assert_eq!(steps, expected_steps);
    for y in top..top + size[1] {
        for x in left..left + size[0] {
            let index = domain.index([x as isize, y as isize]).expect("this rank owns the point");
            assert_eq!(temperature[index], expected[y + 1][x + 1], "the temperature at ({x}, {y})");
        }
    }
    comm.host_barrier()?;
    if comm.rank() == 0 {
        println!("{ranks} ranks converged in {steps} steps, to the same bits as one host");
    }
    Ok(())
}

/// The reference solution. Returns the number of steps, and the temperatures with the fixed edges around
/// them.
fn solve_on_host() -> (usize, [[f32; WIDTH + 2]; HEIGHT + 2]) {
    let mut steps = 0;
    let mut temperature = [[0f32; WIDTH + 2]; HEIGHT + 2];
    temperature[0].fill(1.0);
    loop {
        let old = temperature;
        let mut change = 0f32;
        for y in 1..=HEIGHT {
            for x in 1..=WIDTH {
                let mean = (old[y][x - 1] + old[y][x + 1] + old[y - 1][x] + old[y + 1][x]) / 4.0;
                change = change.max((mean - old[y][x]).abs());
                temperature[y][x] = mean;
            }
        }
        steps += 1;
        if steps % STEPS_PER_TEST == 0 && change <= TOLERANCE {
            return (steps, temperature);
        }
    }
}
