//! The benchmarks of halo exchange and pencil transposes, on cubes.

use super::report::{Report, Row};
use super::timer::Timer;
use super::{Benchmark, Request, Suite};
use crate::bench::usage;
use crate::sizes::parse_count;
use clap::Args;
use gin_rt::collectives::{Domain, Halo, HaloOptions, PencilOptions, Pencils, Transpose};
use gin_rt::{AnyWindow, Communicator, Result, Stream};
use std::array::from_fn;

pub const HALO: Benchmark = Benchmark {
    names: &["halo", "halo-exchange", "halo_exchange"],
    about: "Each rank's cube gets a periodic halo from its neighbours",
    flags: &["sizes", "dtype", "sms", "width", "fields"],
    iters: 20,
    prepare: |request| {
        let Flags { width, fields, .. } = request.flags.grids;
        let cubes = Cubes::new(request, &[128 << 10, 8 << 20, 64 << 20])?;
        let width = width.unwrap_or(1);
        let fields = fields.unwrap_or(1);
        Ok(Box::new(Halos { cubes, width, fields, process_grid: balanced(request.ranks) }))
    },
};

pub const TRANSPOSE: Benchmark = Benchmark {
    names: &["transpose", "transposes"],
    about: "A cube goes from X pencils to Y, Z, Y and X",
    flags: &["sizes", "dtype", "sms", "process-grid", "axis-contiguous"],
    iters: 20,
    prepare: |request| {
        let Flags { process_grid, axis_contiguous, .. } = request.flags.grids;
        let cubes = Cubes::new(request, &[64 << 10, 1 << 20, 16 << 20])?;
        let ranks = request.ranks;
        let process_grid @ [rows, columns] = process_grid.unwrap_or(balanced(ranks));
        if rows * columns != ranks {
            return Err(usage(format!(
                "--process-grid is {rows}x{columns}, but there are {ranks} ranks"
            )));
        }
        Ok(Box::new(Transposes { cubes, process_grid, axis_contiguous }))
    },
};

#[derive(Args)]
#[group(id = "grids")]
pub struct Flags {
    /// The halo's width, in points [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_few)]
    width: Option<usize>,
    /// The fields in one halo exchange [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_few)]
    fields: Option<usize>,
    /// The rows and columns of ranks in a transpose [default: as square as possible]
    #[arg(long, value_name = "RxC", value_parser = parse_process_grid)]
    process_grid: Option<[usize; 2]>,
    /// Make each pencil's own axis its fastest dimension
    #[arg(long)]
    axis_contiguous: bool,
}

fn parse_few(text: &str) -> Result<usize, String> {
    let count = parse_count(text).ok().filter(|count| (1..=256).contains(count));
    count.ok_or(format!("`{text}` is not a count from 1 to 256"))
}

fn parse_process_grid(text: &str) -> Result<[usize; 2], String> {
    let sides = text.split(['x', 'X', '×', '*', ',', ' ']).filter(|side| !side.is_empty());
    match sides.map(parse_count).collect::<Vec<_>>()[..] {
        [Ok(rows), Ok(columns)] => Ok([rows, columns]),
        _ => Err(format!("`{text}` is not rows and columns, such as 2x4")),
    }
}

/// Factors of `ranks` that are close to each other, with the least first.
fn balanced<const D: usize>(mut ranks: usize) -> [usize; D] {
    from_fn(|at| {
        let fitting = (1..).take_while(|side: &usize| side.pow((D - at) as u32) <= ranks);
        let side = fitting.filter(|&side| ranks.is_multiple_of(side)).last().unwrap_or(1);
        ranks /= side;
        side
    })
}

fn by(sides: &[usize]) -> String {
    Vec::from_iter(sides.iter().map(usize::to_string)).join("x")
}

/// What both benchmarks are told. Elements are only moved, so they are all made of 16-bit words.
#[derive(Debug)]
struct Cubes {
    sizes: Vec<usize>,
    words: usize,
    sms: Option<usize>,
}

impl Cubes {
    fn new(request: &Request, usual: &[usize]) -> Result<Self> {
        let name = request.flags.dtype.as_deref().unwrap_or("f32");
        let words = match &*name.trim().to_lowercase() {
            "f16" | "bf16" => 1,
            "f32" | "i32" => 2,
            "f64" | "i64" => 4,
            _ => {
                return Err(usage(format!(
                    "--dtype is `{name}`, which is not f32, f64, f16, bf16, i32 or i64"
                )));
            }
        };
        let sizes = request.sizes.unwrap_or(if request.is_simulated { &[256] } else { usual });
        Ok(Self { sizes: sizes.into(), words, sms: request.flags.sms })
    }

    /// A cube of about `bytes`. If they are a power of two, it is the nearest box whose sides are too.
    fn sides(&self, bytes: usize) -> [usize; 3] {
        match bytes / (2 * self.words) {
            points if points.is_power_of_two() => {
                [2, 1, 0].map(|extra| 1 << ((points.ilog2() + extra) / 3))
            }
            points => [(points as f64).cbrt().round() as usize; 3],
        }
    }

    /// `domain`'s array, with values up to `reach` points outside its box and zeros beyond. No value is zero.
    fn array(&self, domain: &Domain<3>, grid: [usize; 3], reach: usize, field: usize) -> Vec<u16> {
        let mut array = vec![0; domain.len() * self.words];
        let [xs, ys, zs] = from_fn(|at| {
            let first = domain.origin()[at] as isize - reach as isize;
            first..first + (domain.extent()[at] + 2 * reach) as isize
        });
        let x_stride = domain.strides()[0];
        for (y, z) in zs.flat_map(|z| ys.clone().map(move |y| (y, z))) {
            let Some(start) = domain.index([xs.start, y, z]) else { continue };
            let wrap = |along: isize, at: usize| along.rem_euclid(grid[at] as isize) as usize;
            let row = (field * grid[2] + wrap(z, 2)) * grid[1] + wrap(y, 1);
            for (x, index) in xs.clone().zip((start..).step_by(x_stride)) {
                let id = (row * grid[0] + wrap(x, 0)) as u64;
                let bits = id.wrapping_mul(0x9e37_79b9_7f4a_7c15);
                for word in 0..self.words {
                    array[index * self.words + word] = ((bits >> (48 - 16 * word)) as u16).max(1);
                }
            }
        }
        array
    }

    fn count_wrong(&self, got: &[u16], expected: &[u16]) -> u64 {
        let elements = got.chunks(self.words).zip(expected.chunks(self.words));
        elements.filter(|(got, expected)| got != expected).count() as u64
    }
}

#[derive(Debug)]
struct Halos {
    cubes: Cubes,
    width: usize,
    fields: usize,
    process_grid: [usize; 3],
}

impl Suite for Halos {
    fn run(&self, comm: &Communicator, timer: &Timer, report: &mut Report) -> Result<()> {
        let Self { ref cubes, width, fields, process_grid } = *self;
        let mut options = cubes.sms.into_iter().fold(HaloOptions::default(), HaloOptions::sms);
        options = (0..fields).fold(options, |options, _| options.field_of::<u16>(cubes.words));
        report.note("Bytes are those of one rank's halo. Bus bandwidth counts the part that other ranks send.")?;
        for sides in timer.progress.sizes(&cubes.sizes).map(|bytes| cubes.sides(bytes)) {
            let grid = from_fn(|at| process_grid[at] * sides[at]);
            let domain =
                Domain::split(grid, process_grid, comm.rank())?.halo(width).periodic([true; 3]);
            let halo = Halo::structured(comm, &comm.world()?, &domain, &options)?;
            let mut points = 0;
            let mut from_others = 0;
            for neighbour in halo.neighbours() {
                points += neighbour.points;
                from_others += if neighbour.member == comm.rank() { 0 } else { neighbour.points };
            }
            let windows = (0..fields).map(|_| comm.window::<u16>(domain.len() * cubes.words));
            let windows = windows.collect::<Result<Vec<_>>>()?;
            let list = Vec::from_iter(windows.iter().map(|window| window as &dyn AnyWindow));
            let halo = std::cell::RefCell::new(halo);

            for (call, is_split) in [("exchange", false), ("start+wait", true)] {
                for (field, window) in windows.iter().enumerate() {
                    window.write(0, &cubes.array(&domain, grid, 0, field))?;
                }
                let [timing] = timer.time([&|stream| match is_split {
                    true => halo.borrow_mut().start(stream, &list)?.wait(stream),
                    false => halo.borrow().exchange(stream, &list),
                }])?;
                let mut wrong = 0;
                for (field, window) in windows.iter().enumerate() {
                    wrong += cubes
                        .count_wrong(&window.to_vec()?, &cubes.array(&domain, grid, width, field));
                }
                let bus_factor = from_others as f64 / points.max(1) as f64;
                let row = Row::new(points * fields * 2 * cubes.words, timing, bus_factor, wrong);
                let row = row.with("call", call).with("domain", by(&sides));
                let row = row.with("process_grid", by(&process_grid));
                report.row(row.with("width", width).with("fields", fields))?;
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
struct Transposes {
    cubes: Cubes,
    process_grid: [usize; 2],
    axis_contiguous: bool,
}

impl Suite for Transposes {
    fn run(&self, comm: &Communicator, timer: &Timer, report: &mut Report) -> Result<()> {
        report.note("Bytes are those of rank 0's input pencil.")?;
        for bytes in timer.progress.sizes(&self.cubes.sizes) {
            let grid = self.cubes.sides(bytes * comm.world_size());
            match self.cubes.words {
                1 => self.run_on::<1>(grid, comm, timer, report)?,
                2 => self.run_on::<2>(grid, comm, timer, report)?,
                _ => self.run_on::<4>(grid, comm, timer, report)?,
            }
        }
        Ok(())
    }
}

impl Transposes {
    fn run_on<const WORDS: usize>(
        &self,
        grid: [usize; 3],
        comm: &Communicator,
        timer: &Timer,
        report: &mut Report,
    ) -> Result<()> {
        let Self { ref cubes, process_grid, axis_contiguous } = *self;
        let mut options =
            cubes.sms.into_iter().fold(PencilOptions::new(grid, process_grid), PencilOptions::sms);
        if axis_contiguous {
            options = options.axis_contiguous();
        }
        let pencils = Pencils::<[u16; WORDS]>::new(comm, &comm.world()?, &options)?;
        for transpose in Transpose::ALL {
            let [input, output] =
                [transpose.input(), transpose.output()].map(|axis| pencils.pencil(axis));
            let to = comm.window(output.len())?;
            let from = comm.window(input.len())?;
            from.write(0, cubes.array(&input, grid, 0, 0).as_chunks().0)?;
            let [timing] = timer
                .time([&|stream: &Stream| pencils.transpose(stream, transpose, &to, &from)])?;
            let wrong =
                cubes.count_wrong(to.to_vec()?.as_flattened(), &cubes.array(&output, grid, 0, 0));

            let peers =
                process_grid[usize::from(matches!(transpose, Transpose::YToZ | Transpose::ZToY))];
            let row = Row::new(input.len() * 2 * WORDS, timing, 1.0 - 1.0 / peers as f64, wrong);
            let row = row.with("operation", transpose.to_string()).with("grid", by(&grid));
            report.row(
                row.with("process_grid", by(&process_grid))
                    .with("axis_contiguous", axis_contiguous),
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn process_grids_are_balanced_or_as_typed() {
        assert_eq!([1, 7, 8, 16].map(balanced), [[1, 1, 1], [1, 1, 7], [2, 2, 2], [2, 2, 4]]);
        assert_eq!([2, 6, 16].map(balanced), [[1, 2], [2, 3], [4, 4]]);
        for text in ["2x4", " 2 X 4", "2×4", "2, 4"] {
            assert_eq!(parse_process_grid(text), Ok([2, 4]));
        }
        assert!(["2", "2x4x1", "x", "-2x4"].iter().all(|text| parse_process_grid(text).is_err()));
    }
}
