//! The halo plan and its calls.

use super::options::{FieldType, HaloOptions};
use super::structured;
use super::unstructured::Mesh;
use crate::plan::{allgather, check_members_agree};
use crate::ranges::{addresses, overlap};
use crate::regions::{
    Domain, Domain3, Field, MAX_BYTES, Pattern, Phase, RegionExchange, RequiredLengths, Settings,
};
use gin_base::fail;
use gin_host::{AnyWindow, Communicator, Result, Stream, Team};
use gin_region_kernels::tables::FIELDS;

/// A plan that fills each rank's halo from the ranks that own those points.
///
/// ```
/// use gin_rt::collectives::{Domain, Halo, HaloOptions};
///
/// let rows = gin_rt::run_local(2, &gin_rt::Config::default(), |comm| {
///     let domain = Domain::split([8], [2], comm.rank())?.halo(1).periodic([true]);
///     let options = HaloOptions::default().field::<u32>();
///     let mut halo = Halo::structured(comm, &comm.world()?, &domain, &options)?;
///     let field = comm.window::<u32>(domain.len())?;
///     field.write(1, &[0, 1, 2, 3].map(|x| x + 4 * comm.rank() as u32))?;
///
///     let pending = halo.start(comm.stream(), &[&field])?;
///     // Queue the work that needs no halo here.
///     pending.wait(comm.stream())?;
///     comm.stream().synchronize()?;
///     field.to_vec()
/// })?;
/// assert_eq!(rows, [[7, 0, 1, 2, 3, 4], [3, 4, 5, 6, 7, 0]]);
/// # Ok::<(), gin_rt::Error>(())
/// ```
pub struct Halo {
    regions: RegionExchange,
    fields: Vec<FieldType>,
    lengths: RequiredLengths,
    /// The points of this rank's array.
    points: usize,
    neighbours: Vec<Neighbour>,
}

/// A rank that owns some of this rank's halo. It may be this rank itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Neighbour {
    /// Its number in the team.
    pub member: usize,
    /// How many halo points come from it.
    pub points: usize,
    /// Whether they are written to their final place, with no unpacking.
    pub is_in_place: bool,
}

impl Halo {
    /// Collective: a plan for a grid of which this rank has `domain`. The members' domains do not
    /// overlap, and halo points that none owns are left alone.
    ///
    /// A caller that knows the number of dimensions only at run time can give a `Domain<3>`, with one
    /// point in each dimension that the grid lacks.
    pub fn structured<const D: usize>(
        comm: &Communicator,
        team: &Team,
        domain: &Domain<D>,
        options: &HaloOptions,
    ) -> Result<Self> {
        Self::on_grid(comm, team, domain.0, D, options)
    }

    /// `dimensions` is how many of them an error shows.
    fn on_grid(
        comm: &Communicator,
        team: &Team,
        own: Domain3,
        dimensions: usize,
        options: &HaloOptions,
    ) -> Result<Self> {
        let common =
            format!("a grid of {:?}, periodic: {:?}, {}", own.grid, own.periodic, options.common());
        let checked = own.check(dimensions, options.point_bytes());
        check_members_agree(comm, team, "a structured `Halo`", common, checked)?;
        let domains = allgather(comm, team, own)?;
        let lengths = RequiredLengths::new(team, domains.iter().map(|domain| domain.len()));
        Self::new(comm, team, structured::pattern(team, &domains), lengths, options)
    }

    /// Collective: a plan for a mesh, of which this rank's point `i` has the global id `ids[i]`.
    ///
    /// `halo` lists the points that it does not own, in any order. Exactly one member, which may be this
    /// one, owns each of their ids.
    pub fn unstructured(
        comm: &Communicator,
        team: &Team,
        ids: &[u64],
        halo: &[usize],
        options: &HaloOptions,
    ) -> Result<Self> {
        let mesh = Mesh::new(ids, halo).and_then(|mesh| {
            let bytes = options.point_bytes();
            if bytes.saturating_mul(ids.len()) >= MAX_BYTES {
                fail!(
                    InvalidInput,
                    "{} points of {bytes} bytes are not below the limit of 1 TiB",
                    ids.len()
                );
            }
            Ok(mesh)
        });
        let mesh =
            check_members_agree(comm, team, "an unstructured `Halo`", options.common(), mesh)?;
        let lengths = RequiredLengths::new(team, allgather(comm, team, ids.len())?);
        Self::new(comm, team, Ok(mesh.pattern(comm, team)?), lengths, options)
    }

    fn new(
        comm: &Communicator,
        team: &Team,
        pattern: Result<Pattern>,
        lengths: RequiredLengths,
        options: &HaloOptions,
    ) -> Result<Self> {
        let mut fields = Vec::new();
        for (number, field) in options.fields.iter().enumerate() {
            let point_bytes = field.point_bytes();
            let array = (number % FIELDS) as u32;
            if point_bytes != 0 {
                fields.push(Field { point_bytes, launch: number / FIELDS, to: array, from: array });
            }
        }
        let receives = pattern.as_ref().map_or(Vec::new(), |pattern| pattern.receives.clone());
        let patterns =
            pattern.map(|it| vec![if fields.is_empty() { Pattern::default() } else { it }]);
        let HaloOptions { receive, sms, .. } = *options;
        let settings = Settings { fields, receive, is_split: true, is_timed: false, sms };
        let regions = RegionExchange::new(comm, team, settings, patterns)?;
        let mut neighbours = Vec::new();
        for transfer in &receives {
            neighbours.push(Neighbour {
                member: team.rank_of(transfer.peer).expect("a pattern has only members"),
                points: transfer.points(),
                is_in_place: !regions.unpacks(0, transfer.peer),
            });
        }
        let points = lengths.of(comm.rank());
        Ok(Self { regions, fields: options.fields.clone(), lengths, points, neighbours })
    }

    /// Queues the first half of an exchange, which sends this rank's points. Later work may change them,
    /// but must not touch the halo before [`PendingHalo::wait`].
    ///
    /// `fields` has a window for each field of the options, and every member gives the same windows.
    pub fn start<'a>(
        &'a mut self,
        stream: &'a Stream,
        fields: &[&'a dyn AnyWindow],
    ) -> Result<PendingHalo<'a>> {
        self.check(fields)?;
        queue(&self.regions, stream, Phase::Send, fields)?;
        Ok(PendingHalo { regions: &self.regions, fields: fields.to_vec(), stream: Some(stream) })
    }

    /// Queues both halves of an exchange, as one launch for up to seven fields.
    pub fn exchange(&self, stream: &Stream, fields: &[&dyn AnyWindow]) -> Result<()> {
        self.check(fields)?;
        queue(&self.regions, stream, Phase::Both, fields)
    }

    /// Queues the second half of an exchange that has been [detached](PendingHalo::detach). `fields` are
    /// those that it was started with.
    pub fn wait_detached(&self, stream: &Stream, fields: &[&dyn AnyWindow]) -> Result<()> {
        self.check(fields)?;
        queue(&self.regions, stream, Phase::Receive, fields)
    }

    /// The ranks that this one receives from, in the team's order.
    pub fn neighbours(&self) -> &[Neighbour] {
        &self.neighbours
    }

    /// The device memory that this rank keeps for packed data.
    pub fn staging_bytes(&self) -> usize {
        self.regions.staging_bytes()
    }

    fn check(&self, windows: &[&dyn AnyWindow]) -> Result<()> {
        if windows.len() != self.fields.len() {
            fail!(
                InvalidInput,
                "the plan has {} fields, but {} were given",
                self.fields.len(),
                windows.len()
            );
        }
        let used = |number: usize| {
            addresses(windows[number].untyped(), self.points * self.fields[number].point_bytes())
        };
        for (number, field) in self.fields.iter().enumerate() {
            let window = windows[number].untyped();
            field.check_elements(number, window)?;
            for (earlier, other) in windows[..number].iter().enumerate() {
                if std::ptr::eq(other.untyped(), window) {
                    fail!(InvalidInput, "fields {earlier} and {number} are the same window");
                }
                if overlap(&used(earlier), &used(number)) {
                    fail!(InvalidInput, "fields {earlier} and {number} overlap in memory");
                }
            }
            self.lengths.check(format_args!("field {number}"), window, field.point_bytes())?;
        }
        Ok(())
    }
}

/// Queues a phase of an exchange. Members may differ in whether they split an exchange, so its
/// description does not say.
fn queue(
    regions: &RegionExchange,
    stream: &Stream,
    phase: Phase,
    fields: &[&dyn AnyWindow],
) -> Result<()> {
    let description = format_args!("a halo exchange of windows {}", WindowIds(fields));
    regions.queue(stream, 0, phase, fields, description)
}

/// Displays the numbers by which all ranks know some windows.
struct WindowIds<'a>(&'a [&'a dyn AnyWindow]);

impl std::fmt::Display for WindowIds<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.iter().map(|window| window.untyped().id())).finish()
    }
}

/// An exchange that has been started. Dropping it queues the wait on the stream that started it.
#[must_use = "dropping it waits at once, so nothing overlaps the exchange"]
pub struct PendingHalo<'a> {
    regions: &'a RegionExchange,
    fields: Vec<&'a dyn AnyWindow>,
    /// The stream that started the exchange, until the wait has been queued.
    stream: Option<&'a Stream>,
}

impl PendingHalo<'_> {
    /// Queues the second half of the exchange, after which the halo is filled. `stream` need not be
    /// the one that started it.
    pub fn wait(mut self, stream: &Stream) -> Result<()> {
        self.stream = None;
        queue(self.regions, stream, Phase::Receive, &self.fields)
    }

    /// Ends the borrow of the plan without waiting, for a binding to another language. The plan's next
    /// call must be [`Halo::wait_detached`].
    pub fn detach(mut self) {
        self.stream = None;
    }
}

impl Drop for PendingHalo<'_> {
    fn drop(&mut self) {
        if let Some(stream) = self.stream {
            // If it cannot be queued, the plan's next exchange reports that.
            drop(queue(self.regions, stream, Phase::Receive, &self.fields));
        }
    }
}

impl std::fmt::Debug for Halo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Halo({} fields from {:?})", self.fields.len(), self.neighbours)
    }
}

impl std::fmt::Debug for PendingHalo<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("PendingHalo")
    }
}
