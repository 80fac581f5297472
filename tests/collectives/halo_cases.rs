//! Halo exchanges of any shape, each with what a sequential program would get.

use crate::rounds::{Contents, check_rounds, noise, points_in_memory, random_factors, random_team};
use fastrand::Rng;
use gin_rt::collectives::{Domain, Halo, HaloOptions, Receive};
use gin_rt::{AnyWindow, Communicator, Result, Team};
use std::array::from_fn;

/// What an exchange does to one point of an array.
#[derive(Clone, Copy)]
pub enum Point {
    /// It has this global id.
    Owned(usize),
    /// It gets the value of this global id.
    Filled(usize),
    Untouched,
}

/// How a case is exchanged, whatever its shape.
#[derive(Clone, Debug)]
pub struct Style {
    pub point_bytes: Vec<usize>,
    pub receive: Receive,
    pub sms: usize,
    /// Odd, so that a replay starts in the other half of each inbox.
    pub rounds: usize,
    pub replays: Option<usize>,
}

impl Style {
    pub fn of(point_bytes: &[usize]) -> Self {
        Self {
            point_bytes: point_bytes.into(),
            receive: Receive::Auto,
            sms: 2,
            rounds: 3,
            replays: None,
        }
    }

    /// Windows are made by all ranks, so all teams have the same number.
    pub fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let fields = if seed % 11 == 7 { 9 + rng.usize(..9) } else { rng.usize(1..4) };
        Self {
            point_bytes: (0..fields)
                .map(|_| [1, 2, 3, 4, 8, 8, 12, 16, 48][rng.usize(..9)])
                .collect(),
            receive: if rng.u8(..4) == 0 { Receive::Packed } else { Receive::Auto },
            sms: rng.usize(1..4),
            rounds: 3,
            replays: (rng.u8(..4) == 0).then_some(2),
        }
    }

    pub fn options(&self) -> HaloOptions {
        let options = HaloOptions::default().receive(self.receive).sms(self.sms);
        self.point_bytes.iter().fold(options, |options, &bytes| options.field_of::<u8>(bytes))
    }

    pub fn check(&self, comm: &Communicator, halo: &mut Halo, points: &[Point]) -> Result<()> {
        let windows = self.point_bytes.iter().map(|bytes| comm.window::<u8>(points.len() * bytes));
        self.check_in(comm, halo, points, &windows.collect::<Result<Vec<_>>>()?)
    }

    /// The second round is one call, and the others are two.
    pub fn check_in(
        &self,
        comm: &Communicator,
        halo: &mut Halo,
        points: &[Point],
        windows: &[gin_rt::Window<u8>],
    ) -> Result<()> {
        let filled = points.iter().filter(|point| matches!(point, Point::Filled(_))).count();
        assert_eq!(halo.neighbours().iter().map(|it| it.points).sum::<usize>(), filled);
        let fields = Vec::from_iter(windows.iter().map(|window| window as &dyn AnyWindow));
        let field = |round, (field, &bytes): (usize, &usize)| {
            let mut before = Vec::new();
            let mut after = Vec::new();
            for (index, &point) in points.iter().enumerate() {
                let value = |id| [round, field, 0, id];
                let junk = [round, field, 1 + comm.rank(), index];
                let keys = match point {
                    Point::Owned(id) => (value(id), value(id)),
                    Point::Filled(id) => (junk, value(id)),
                    Point::Untouched => (junk, junk),
                };
                before.extend(noise(keys.0, bytes));
                after.extend(noise(keys.1, bytes));
            }
            Contents { before, after }
        };
        let contents =
            |round| self.point_bytes.iter().enumerate().map(|it| field(round, it)).collect();
        check_rounds(comm, windows, (self.rounds, self.replays), contents, |stream, round| {
            match round {
                1 => halo.exchange(stream, &fields),
                _ => halo.start(stream, &fields)?.wait(stream),
            }
        })
    }
}

/// A structured grid, as one member sees it.
#[derive(Clone, Debug)]
pub struct Boxes<const D: usize> {
    pub grid: [usize; D],
    /// Each member's origin and extent.
    pub owned: Vec<([usize; D], [usize; D])>,
    pub periodic: [bool; D],
    pub halo: [[usize; 2]; D],
    pub margins: [[usize; 2]; D],
    pub order: [usize; D],
}

impl<const D: usize> Boxes<D> {
    /// Equal boxes, and a periodic halo of one width.
    pub fn even(extent: [usize; D], parts: [usize; D], width: usize) -> Self {
        let places = points_in_memory([0; D], parts, from_fn(|at| at));
        let owned =
            places.iter().map(|place| (from_fn(|at| place[at] as usize * extent[at]), extent));
        Self {
            grid: from_fn(|at| extent[at] * parts[at]),
            owned: owned.collect(),
            periodic: [true; D],
            halo: [[width; 2]; D],
            margins: [[width; 2]; D],
            order: from_fn(|at| at),
        }
    }

    /// Uneven and empty boxes, perhaps with a hole, and halos that may be wider than the grid.
    fn random(rng: &mut Rng, team: &Team, longest: usize) -> Self {
        let grid = from_fn(|_| rng.usize(1..=longest));
        let parts = random_factors::<D>(rng, team.size());
        let cuts: [Vec<usize>; D] = from_fn(|at| {
            let mut cuts = Vec::from_iter((1..parts[at]).map(|_| rng.usize(..=grid[at])));
            cuts.extend([0, grid[at]]);
            cuts.sort_unstable();
            cuts
        });
        let mut owned: Vec<([usize; D], [usize; D])> = Vec::new();
        for place in points_in_memory([0; D], parts, from_fn(|at| at)) {
            let cut = |at: usize, next: usize| cuts[at][place[at] as usize + next];
            let is_hole = rng.u8(..12) == 0;
            owned.push((
                from_fn(|at| cut(at, 0)),
                from_fn(|at| if is_hole { 0 } else { cut(at, 1) - cut(at, 0) }),
            ));
        }
        rng.shuffle(&mut owned);
        let periodic = from_fn(|_| rng.bool());
        // Sometimes each member has widths and an order of its own.
        let rng =
            &mut Rng::with_seed(rng.u64(..) ^ (team.rank() * usize::from(rng.u8(..3) == 0)) as u64);
        let widest = [1, 2, 9 / D][rng.usize(..3)];
        let halo: [[usize; 2]; D] = from_fn(|_| from_fn(|_| rng.usize(..=widest)));
        let spare = rng.usize(..2);
        let margins = halo.map(|sides| sides.map(|width| width + rng.usize(..=spare)));
        let mut order = from_fn(|at| at);
        rng.shuffle(&mut order);
        Self { grid, owned, periodic, halo, margins, order }
    }

    pub fn domain(&self, member: usize) -> Domain<D> {
        let (origin, extent) = self.owned[member];
        let domain = Domain::new(self.grid, origin, extent).periodic(self.periodic);
        domain.halo_widths(self.halo).margins(self.margins).order(self.order)
    }

    /// The reference, point by point.
    pub fn points(&self, member: usize) -> Vec<Point> {
        let within = |(origin, extent): ([usize; D], [usize; D]),
                      widths: [[usize; 2]; D],
                      point: [isize; D]| {
            (0..D).all(|at| {
                let along = point[at] - origin[at] as isize;
                -(widths[at][0] as isize) <= along && along < (extent[at] + widths[at][1]) as isize
            })
        };
        let own @ (origin, extent) = self.owned[member];
        if extent.contains(&0) {
            return Vec::new();
        }
        let first = from_fn(|at| origin[at] as isize - self.margins[at][0] as isize);
        let shape = from_fn(|at| self.margins[at][0] + extent[at] + self.margins[at][1]);
        let classify = |point: [isize; D]| {
            let wrapped: [isize; D] = from_fn(|at| match self.periodic[at] {
                true => point[at].rem_euclid(self.grid[at] as isize),
                false => point[at],
            });
            let id = || (0..D).fold(0, |id, at| id * self.grid[at] + wrapped[at] as usize);
            let has_owner = self.owned.iter().any(|&theirs| within(theirs, [[0; 2]; D], wrapped));
            match point {
                _ if within(own, [[0; 2]; D], point) => Point::Owned(id()),
                _ if within(own, self.halo, point) && has_owner => Point::Filled(id()),
                _ => Point::Untouched,
            }
        };
        points_in_memory(first, shape, self.order).into_iter().map(classify).collect()
    }

    pub fn check(&self, comm: &Communicator, team: &Team, style: &Style) -> Result<Halo> {
        let mut halo = Halo::structured(comm, team, &self.domain(team.rank()), &style.options())?;
        style.check(comm, &mut halo, &self.points(team.rank())).map(|()| halo)
    }
}

/// `scale` is about the most points that a grid has.
pub fn check_random_grid(comm: &Communicator, seed: u64, scale: usize) -> Result<()> {
    let (team, mut rng) = random_team(comm, seed)?;
    let style = Style::random(seed);
    let square = scale.isqrt();
    let cube = (scale as f64).cbrt() as usize;
    match rng.usize(..5) {
        0 => Boxes::<1>::random(&mut rng, &team, square).check(comm, &team, &style),
        1 | 2 => Boxes::<2>::random(&mut rng, &team, square).check(comm, &team, &style),
        _ => Boxes::<3>::random(&mut rng, &team, cube).check(comm, &team, &style),
    }
    .map(drop)
}

/// `scale` is about the most points that a member has. Some have none, and some need an id twice.
pub fn check_random_mesh(comm: &Communicator, seed: u64, scale: usize) -> Result<()> {
    let (team, mut rng) = random_team(comm, seed)?;
    let style = Style::random(seed);
    let owners =
        Vec::from_iter((0..rng.usize(..scale * team.size())).map(|_| rng.usize(..team.size())));
    let rng = &mut Rng::with_seed(rng.u64(..) ^ team.rank() as u64);
    let owned = (0..owners.len()).filter(|&id| owners[id] == team.rank());
    let wanted = if owners.is_empty() || rng.u8(..6) == 0 { 0 } else { rng.usize(..scale) };
    let mut wanted = Vec::from_iter((0..wanted).map(|_| rng.usize(..owners.len())));
    wanted.sort_by_key(|&id| owners[id]);
    let mut points =
        Vec::from_iter(owned.map(Point::Owned).chain(wanted.into_iter().map(Point::Filled)));
    // Otherwise each neighbour's part of the halo is contiguous.
    if rng.bool() {
        rng.shuffle(&mut points);
    }
    let id = |point: &Point| match *point {
        Point::Owned(id) | Point::Filled(id) => u64::MAX - 7 * id as u64,
        Point::Untouched => unreachable!(),
    };
    let mut outer =
        Vec::from_iter((0..points.len()).filter(|&at| matches!(points[at], Point::Filled(_))));
    rng.shuffle(&mut outer);
    let ids = Vec::from_iter(points.iter().map(id));
    style.check(
        comm,
        &mut Halo::unstructured(comm, &team, &ids, &outer, &style.options())?,
        &points,
    )
}
