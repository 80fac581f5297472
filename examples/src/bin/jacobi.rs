//! The steady heat in a plate with one hot edge, by Jacobi iteration. Each rank has a box of the plate,
//! and updates its interior while its halo is on the way. The hosts wait only to test for convergence.

use gin_example_kernels::jacobi::{relax_edges, relax_interior};
use gin_rt::collectives::{Domain, Halo, HaloOptions, ReduceOp, Standard, StandardOptions};
use gin_rt::{Communicator, Grid, Result};

const WIDTH: usize = 24;
const HEIGHT: usize = 17;
const TOLERANCE: f32 = 2e-3;
const STEPS_PER_TEST: usize = 10;
const BLOCKS: usize = 2;

fn main() -> Result<()> {
    gin_examples::run(4, solve)
}

fn solve(comm: &Communicator) -> Result<()> {
    let ranks = comm.world_size();
    let team = comm.world()?;
    let stream = comm.stream();
    let down = (1..=ranks.isqrt()).rfind(|parts| ranks.is_multiple_of(*parts)).unwrap_or(1);
    let domain = Domain::split([WIDTH, HEIGHT], [ranks / down, down], comm.rank())?.halo(1);
    let [left, top] = domain.origin();
    let size = domain.extent();
    assert!(size[0] >= 2 && size[1] >= 2, "the plate is too small for {ranks} ranks");

    let mut halo = Halo::structured(comm, &team, &domain, &HaloOptions::default().field::<f32>())?;
    let standard = Standard::new(comm, &team, &StandardOptions::default())?;
    let mut old = comm.window::<f32>(domain.len())?;
    let mut new = comm.window::<f32>(domain.len())?;
    let changes = comm.buffer::<f32>(BLOCKS)?;
    let grid = Grid::new(BLOCKS, 32);

    // An exchange leaves alone the halo outside the plate, which therefore holds the fixed edges.
    if let Some(above) = domain.index([left as isize, -1]) {
        old.write(above, &vec![1.0; size[0]])?;
        new.write(above, &vec![1.0; size[0]])?;
    }

    let mut steps = 0;
    while steps == 0 || changes.to_vec()?.iter().any(|&change| change > TOLERANCE) {
        for _ in 0..STEPS_PER_TEST {
            let pending = halo.start(stream, &[&old])?;
            stream.launch::<relax_interior>(grid, (&new, &old, size, &changes))?;
            pending.wait(stream)?;
            stream.launch::<relax_edges>(grid, (&new, &old, size, &changes))?;
            std::mem::swap(&mut old, &mut new);
        }
        standard.all_reduce(stream, &changes, &changes, BLOCKS, ReduceOp::Max)?;
        stream.synchronize()?;
        steps += STEPS_PER_TEST;
    }

    let heat = old.to_vec()?;
    let (expected_steps, expected) = solve_alone();
    assert_eq!(steps, expected_steps);
    for (x, y) in (left..left + size[0]).flat_map(|x| (top..top + size[1]).map(move |y| (x, y))) {
        let at = domain.index([x as isize, y as isize]).expect("the point is in the box");
        assert_eq!(heat[at], expected[y + 1][x + 1], "the heat at ({x}, {y})");
    }
    comm.host_barrier()?;
    if comm.rank() == 0 {
        println!("{ranks} ranks converged in {steps} steps, to the very bits that one host gets");
    }
    Ok(())
}

/// The steps that the whole plate takes, and its heat then, with the edges round it.
fn solve_alone() -> (usize, [[f32; WIDTH + 2]; HEIGHT + 2]) {
    let mut steps = 0;
    let mut heat = [[0f32; WIDTH + 2]; HEIGHT + 2];
    heat[0].fill(1.0);
    loop {
        let old = heat;
        let mut change = 0f32;
        for (x, y) in (1..=WIDTH).flat_map(|x| (1..=HEIGHT).map(move |y| (x, y))) {
            heat[y][x] = (old[y][x - 1] + old[y][x + 1] + old[y - 1][x] + old[y + 1][x]) / 4.0;
            change = change.max((heat[y][x] - old[y][x]).abs());
        }
        steps += 1;
        if steps % STEPS_PER_TEST == 0 && change <= TOLERANCE {
            return (steps, heat);
        }
    }
}
