//! `gin bench transpose`.

use super::cubes::{Cubes, balanced_grid, format_sides};
use crate::collectives::{PencilOptions, Pencils, Transpose};
use crate::command::bench::benchmark::{Benchmark, Request, Rounds, Suite};
use crate::command::bench::collective::rows::{self, Measurement};
use crate::command::bench::collective::timer::Timer;
use crate::command::bench::report::Report;
use crate::command::parse::usage_error;
use crate::{Communicator, Result, Stream};

pub const TRANSPOSE: Benchmark = Benchmark {
    names: &["transpose", "transposes"],
    about: "A cube goes from X pencils to Y, Z, Y and X",
    flags: &["sizes", "dtype", "sms", "process-grid", "axis-contiguous"],
    iters: 20,
    checked_unit: "elements",
    prepare,
};

/// The flags of the transpose benchmark, checked and with their defaults filled in.
#[derive(Debug)]
struct Settings {
    cubes: Cubes,
    /// The rows and columns of ranks.
    process_grid: [usize; 2],
    axis_contiguous: bool,
}

fn prepare(request: &Request) -> Result<Box<dyn Suite>> {
    let flags = &request.flags.collective;
    let ranks = request.ranks;
    let cubes = Cubes::new(request, &[64 << 10, 1 << 20, 16 << 20])?;
    let process_grid = flags.process_grid.unwrap_or(balanced_grid(ranks));
    let [rows, columns] = process_grid;
    if rows * columns != ranks {
        return Err(usage_error(format_args!(
            "--process-grid is {rows}x{columns}, but there are {ranks} ranks"
        )));
    }
    Ok(Box::new(Settings { cubes, process_grid, axis_contiguous: flags.axis_contiguous }))
}

impl Suite for Settings {
    fn run(&self, comm: &Communicator, rounds: Rounds, report: &mut Report) -> Result<()> {
        let timer = rows::begin(comm, rounds, report)?;
        report.note("Bytes are those of rank 0's input pencil.")?;
        for bytes in report.progress().sizes(&self.cubes.sizes) {
            let grid = self.cubes.sides(bytes * comm.world_size());
            match self.cubes.words {
                1 => self.measure::<1>(grid, comm, &timer, report)?,
                2 => self.measure::<2>(grid, comm, &timer, report)?,
                _ => self.measure::<4>(grid, comm, &timer, report)?,
            }
        }
        Ok(())
    }
}

impl Settings {
    /// Times the four transposes of a grid whose elements have `WORDS` 16-bit words.
    fn measure<const WORDS: usize>(
        &self,
        grid: [usize; 3],
        comm: &Communicator,
        timer: &Timer,
        report: &mut Report,
    ) -> Result<()> {
        let Self { ref cubes, process_grid, axis_contiguous } = *self;
        let mut options = PencilOptions::new(grid, process_grid);
        if let Some(sms) = cubes.sms {
            options = options.sms(sms);
        }
        if axis_contiguous {
            options = options.axis_contiguous();
        }
        let pencils = Pencils::<[u16; WORDS]>::new(comm, &comm.world()?, &options)?;
        for transpose in Transpose::ALL {
            let input = pencils.pencil(transpose.input());
            let output = pencils.pencil(transpose.output());
            let to = comm.window(output.len())?;
            let from = comm.window(input.len())?;
            from.write(0, cubes.array(&input, grid, 0, 0).as_chunks().0)?;
            let call = |stream: &Stream| pencils.transpose(stream, transpose, &to, &from);
            let [timing] = timer.time([&call])?;
            let expected = cubes.array(&output, grid, 0, 0);
            let wrong = cubes.count_wrong(to.to_vec()?.as_flattened(), &expected);

            let mut row = report.new_row();
            row.column("operation", transpose.to_string());
            row.column("grid", format_sides(&grid));
            row.column("process_grid", format_sides(&process_grid));
            row.column("axis_contiguous", axis_contiguous);
            let exchanging_ranks = match transpose {
                Transpose::YToZ | Transpose::ZToY => process_grid[1],
                _ => process_grid[0],
            };
            let bytes = input.len() * cubes.element_bytes();
            let bus_factor = 1.0 - 1.0 / exchanging_ranks as f64;
            Measurement { bytes, timing, calls: 1, bus_factor, wrong }.report(row, report)?;
        }
        Ok(())
    }
}
