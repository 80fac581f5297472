//! Transposes of any shape, each with what a sequential program would get.

use crate::rounds::{Contents, check_rounds, noise, points_in_memory, random_factors, random_team};
use bytemuck::Pod;
use gin_rt::collectives::{Axis, PencilOptions, Pencils, Transpose};
use gin_rt::{Communicator, Result, Team, Window};
use std::array::from_fn;
use std::fmt::Debug;
use std::ops::Range;

pub const AXES: [Axis; 3] = [Axis::X, Axis::Y, Axis::Z];

/// A grid, its division into pencils, and how it is transposed.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub grid: [usize; 3],
    pub process_grid: [usize; 2],
    pub orders: [[usize; 3]; 3],
    pub margins: [[usize; 3]; 3],
    pub in_place: bool,
    pub report: bool,
    pub sms: usize,
    pub replays: Option<usize>,
}

impl Case {
    pub fn new(grid: [usize; 3], process_grid: [usize; 2]) -> Self {
        let orders = [[0, 1, 2]; 3];
        let margins = [[0; 3]; 3];
        Self {
            grid,
            process_grid,
            orders,
            margins,
            in_place: false,
            report: false,
            sms: 2,
            replays: None,
        }
    }

    pub fn axis_contiguous(self) -> Self {
        Self { orders: [[0, 1, 2], [1, 2, 0], [2, 0, 1]], ..self }
    }

    /// The reference: for each element of `member`'s array, which point of the grid it is, if any.
    pub fn points(&self, axis: usize, member: usize) -> Vec<Option<usize>> {
        let [rows, columns] = self.process_grid;
        let row = (member / columns, rows);
        let column = (member % columns, columns);
        let whole = (0, 1);
        let places = [[whole, row, column], [row, whole, column], [row, column, whole]][axis];
        // Dealing the points out in turn gives each part its size.
        let dealt = |at: usize, parts: Range<usize>| {
            (0..self.grid[at]).filter(|point| parts.contains(&(point % places[at].1))).count()
        };
        let origin: [usize; 3] = from_fn(|at| dealt(at, 0..places[at].0));
        let extent: [usize; 3] = from_fn(|at| dealt(at, places[at].0..places[at].0 + 1));
        let margins = if extent.contains(&0) { [0; 3] } else { self.margins[axis] };
        let first = from_fn(|at| origin[at] as isize - margins[at] as isize);
        let id = |point: [isize; 3]| {
            (0..3).try_fold(0, |id, at| {
                let inside = (0..extent[at] as isize).contains(&(point[at] - origin[at] as isize));
                inside.then(|| id * self.grid[at] + point[at] as usize)
            })
        };
        let shape = from_fn(|at| extent[at] + 2 * margins[at]);
        points_in_memory(first, shape, self.orders[axis]).into_iter().map(id).collect()
    }

    pub fn plan<T: Pod>(&self, comm: &Communicator, team: &Team) -> Result<Pencils<T>> {
        let mut options = PencilOptions::new(self.grid, self.process_grid).sms(self.sms);
        for (at, axis) in AXES.into_iter().enumerate() {
            options = options.order(axis, self.orders[at]).margins(axis, self.margins[at]);
        }
        Pencils::new(comm, team, &options.in_place(self.in_place).report(self.report))
    }

    pub fn check<T: Pod + PartialEq + Debug>(
        &self,
        comm: &Communicator,
        team: &Team,
    ) -> Result<Pencils<T>> {
        let pencils = self.plan(comm, team)?;
        let windows = [comm.window(pencils.max_len())?, comm.window(pencils.max_len())?];
        self.check_in(comm, team, &pencils, &windows).map(|()| pencils)
    }

    /// Each of the four transposes goes from the first window to the second, or in place to itself.
    pub fn check_in<T: Pod + PartialEq + Debug>(
        &self,
        comm: &Communicator,
        team: &Team,
        pencils: &Pencils<T>,
        windows: &[Window<T>; 2],
    ) -> Result<()> {
        let points = [0, 1, 2].map(|axis| self.points(axis, team.rank()));
        assert_eq!(AXES.map(|axis| pencils.pencil(axis).len()), points.each_ref().map(Vec::len));
        let output = usize::from(!self.in_place);
        let element =
            |key| bytemuck::pod_read_unaligned(&Vec::from_iter(noise(key, size_of::<T>())));
        let contents = |round: usize| {
            let fill = |array: &mut Vec<T>, axis: usize| {
                let owned =
                    points[axis].iter().enumerate().filter_map(|(at, id)| Some((at, (*id)?)));
                for (at, id) in owned {
                    array[at] = element([round, 2, 0, id]);
                }
            };
            let junk = |window| {
                (0..pencils.max_len()).map(move |at| element([round, window, comm.rank(), at]))
            };
            let mut before = [0, 1].map(|window| junk(window).collect());
            fill(&mut before[0], [0, 1, 2, 1][round % 4]);
            let mut after = before.clone();
            fill(&mut after[output], [1, 2, 1, 0][round % 4]);
            before
                .into_iter()
                .zip(after)
                .map(|(before, after)| Contents { before, after })
                .collect()
        };
        check_rounds(comm, windows, (4, self.replays), contents, |stream, round| {
            pencils.transpose(stream, Transpose::ALL[round], &windows[output], &windows[0])
        })
    }
}

pub fn check_random(comm: &Communicator, seed: u64, longest: usize) -> Result<()> {
    let (team, mut rng) = random_team(comm, seed)?;
    let shortest = usize::from(rng.u8(..10) != 0);
    let grid = from_fn(|_| {
        let longest = [3, longest, longest][rng.usize(..3)];
        rng.usize(shortest..=longest)
    });
    let mut case = Case::new(grid, random_factors(&mut rng, team.size()));
    match rng.u8(..3) {
        0 => case = case.axis_contiguous(),
        1 => {
            for order in case.orders.iter_mut() {
                rng.shuffle(order);
            }
        }
        _ => {}
    }
    if rng.u8(..3) == 0 {
        case.margins = from_fn(|_| from_fn(|_| rng.usize(..2)));
    }
    case.in_place = rng.u8(..4) == 0;
    case.report = rng.bool();
    case.sms = rng.usize(1..4);
    case.replays = (rng.u8(..3) == 0).then_some(2);
    // Windows are made by all ranks, so all teams have the same type.
    match seed % 5 {
        0 | 1 => case.check::<u32>(comm, &team).map(drop),
        2 => case.check::<u64>(comm, &team).map(drop),
        3 => case.check::<[u64; 2]>(comm, &team).map(drop),
        _ => case.check::<[u16; 3]>(comm, &team).map(drop),
    }
}
