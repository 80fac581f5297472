//! `gin bench halo`.

use super::cubes::{Cubes, balanced_grid, format_sides};
use crate::collectives::{Domain, Halo, HaloOptions};
use crate::command::bench::benchmark::{Benchmark, Request, Rounds, Suite};
use crate::command::bench::collective::rows::{self, Measurement};
use crate::command::bench::collective::timer::{Phase, Timer};
use crate::command::bench::report::Report;
use crate::{AnyWindow, Communicator, Result, Stream};
use std::cell::RefCell;

pub const HALO: Benchmark = Benchmark {
    names: &["halo", "halo-exchange", "halo_exchange"],
    about: "Each rank's cube gets a periodic halo from its neighbours",
    flags: &["sizes", "dtype", "sms", "width", "fields"],
    iters: 20,
    checked_unit: "elements",
    prepare,
};

/// The flags of the halo benchmark, with their defaults filled in.
#[derive(Debug)]
struct Settings {
    cubes: Cubes,
    width: usize,
    fields: usize,
    process_grid: [usize; 3],
}

fn prepare(request: &Request) -> Result<Box<dyn Suite>> {
    let flags = &request.flags.collective;
    Ok(Box::new(Settings {
        cubes: Cubes::new(request, &[128 << 10, 8 << 20, 64 << 20])?,
        width: flags.width.unwrap_or(1),
        fields: flags.fields.unwrap_or(1),
        process_grid: balanced_grid(request.ranks),
    }))
}

impl Suite for Settings {
    fn run(&self, comm: &Communicator, rounds: Rounds, report: &mut Report) -> Result<()> {
        let timer = rows::begin(comm, rounds, report)?;
        report.note("Bytes are those of one rank's halo. Bus bandwidth counts the part that other ranks send.")?;
        for bytes in report.progress().sizes(&self.cubes.sizes) {
            self.measure(self.cubes.sides(bytes), comm, &timer, report)?;
        }
        Ok(())
    }
}

impl Settings {
    fn options(&self) -> HaloOptions {
        let mut options = HaloOptions::default();
        if let Some(sms) = self.cubes.sms {
            options = options.sms(sms);
        }
        for _ in 0..self.fields {
            options = options.field_of::<u16>(self.cubes.words);
        }
        options
    }

    /// Times both forms of the exchange, where each rank's box has these `sides`.
    fn measure(
        &self,
        sides: [usize; 3],
        comm: &Communicator,
        timer: &Timer,
        report: &mut Report,
    ) -> Result<()> {
        let Self { ref cubes, width, fields, process_grid } = *self;
        let grid = std::array::from_fn(|axis| process_grid[axis] * sides[axis]);
        let domain =
            Domain::split(grid, process_grid, comm.rank())?.halo(width).periodic([true; 3]);
        let halo = Halo::structured(comm, &comm.world()?, &domain, &self.options())?;
        let mut points = 0;
        let mut points_from_others = 0;
        for neighbour in halo.neighbours() {
            points += neighbour.points;
            if neighbour.member != comm.rank() {
                points_from_others += neighbour.points;
            }
        }
        let mut windows = Vec::new();
        for _ in 0..fields {
            windows.push(comm.window::<u16>(domain.len() * cubes.words)?);
        }
        let untyped: Vec<_> = windows.iter().map(|window| window as &dyn AnyWindow).collect();

        let halo = RefCell::new(halo);
        let exchange = |stream: &Stream| halo.borrow().exchange(stream, &untyped);
        let split = |stream: &Stream| halo.borrow_mut().start(stream, &untyped)?.wait(stream);
        let calls: [(_, Phase); 2] = [("exchange", &exchange), ("start+wait", &split)];
        for (name, call) in calls {
            for (field, window) in windows.iter().enumerate() {
                window.write(0, &cubes.array(&domain, grid, 0, field))?;
            }
            let [timing] = timer.time([call])?;
            let mut wrong = 0;
            for (field, window) in windows.iter().enumerate() {
                let expected = cubes.array(&domain, grid, width, field);
                wrong += cubes.count_wrong(&window.to_vec()?, &expected);
            }

            let mut row = report.new_row();
            row.column("call", name);
            row.column("domain", format_sides(&sides));
            row.column("process_grid", format_sides(&process_grid));
            row.column("width", width);
            row.column("fields", fields);
            let bytes = points * fields * cubes.element_bytes();
            let bus_factor = points_from_others as f64 / points.max(1) as f64;
            Measurement { bytes, timing, calls: 1, bus_factor, wrong }.report(row, report)?;
        }
        Ok(())
    }
}
