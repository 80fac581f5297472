//! Halo exchange, on structured grids and on meshes.

mod structured;
mod unstructured;

use crate::plan::{allgather, check_members_agree};
use crate::regions::{
    Domain, Field, MAX_BYTES, Pattern, Phase, Receive, RegionExchange, RequiredLengths, Settings,
    Transfer, overlap, refuse,
};
use bytemuck::Pod;
use gin_host::TypeName;
use gin_host::{AnyWindow, Communicator, Result, Stream, Team};
use gin_region_kernels::tables::FIELDS;
use unstructured::Mesh;

/// The fields that a [`Halo`] exchanges, and how. A team's members give the same, except for `sms`.
#[derive(Clone, Debug, Default)]
pub struct HaloOptions {
    fields: Vec<FieldType>,
    receive: Receive,
    sms: Option<usize>,
}

#[derive(Clone, Debug)]
struct FieldType {
    /// Only compared between members, as part of the options.
    _element: String,
    element_size: usize,
    components: usize,
}

impl FieldType {
    fn point_bytes(&self) -> usize {
        self.element_size.saturating_mul(self.components)
    }
}

impl HaloOptions {
    /// Adds a field with one `T` at each point.
    #[must_use]
    pub fn field<T: Pod>(self) -> Self {
        self.field_of::<T>(1)
    }

    /// Adds a field with `components` consecutive `T`s at each point, such as the levels of a column.
    #[must_use]
    pub fn field_of<T: Pod>(mut self, components: usize) -> Self {
        let _element = TypeName::<T>::default().to_string();
        self.fields.push(FieldType { _element, element_size: size_of::<T>(), components });
        self
    }

    /// Where the halo first lands.
    #[must_use]
    pub fn receive(self, receive: Receive) -> Self {
        Self { receive, ..self }
    }

    /// The most SMs that a launch takes. By default it is this rank's share of the GPU.
    #[must_use]
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// What a team's members must agree on.
    fn common(&self) -> String {
        format!("fields: {:?}, receive: {:?}", self.fields, self.receive)
    }

    /// Of all the fields together.
    fn point_bytes(&self) -> usize {
        self.fields.iter().map(FieldType::point_bytes).fold(0, usize::saturating_add)
    }
}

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
    /// Those of this rank's array.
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
    pub fn structured<const D: usize>(
        comm: &Communicator,
        team: &Team,
        domain: &Domain<D>,
        options: &HaloOptions,
    ) -> Result<Self> {
        let own = domain.0;
        let grid = &own.grid[..D];
        let periodic = &own.periodic[..D];
        let common = format!("a grid of {grid:?}, periodic: {periodic:?}, {}", options.common());
        check_members_agree(
            comm,
            team,
            format_args!("{common}"),
            own.check(D, options.point_bytes()),
        )?;
        let domains = allgather(comm, team, &own)?;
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
        let mesh = Mesh::new(ids, halo).and_then(|mesh| match options.point_bytes() {
            bytes if bytes.saturating_mul(ids.len()) < MAX_BYTES => Ok(mesh),
            bytes => {
                refuse!("{} points of {bytes} bytes are not below the limit of 1 TiB", ids.len())
            }
        });
        let mesh =
            check_members_agree(comm, team, format_args!("a mesh, {}", options.common()), mesh)?;
        let lengths = RequiredLengths::new(team, allgather(comm, team, &ids.len())?);
        Self::new(comm, team, Ok(mesh.pattern(comm, team)?), lengths, options)
    }

    fn new(
        comm: &Communicator,
        team: &Team,
        pattern: Result<Pattern>,
        lengths: RequiredLengths,
        options: &HaloOptions,
    ) -> Result<Self> {
        let field = |(number, field): (usize, &FieldType)| {
            let launch = number / FIELDS;
            let array = (number % FIELDS) as u32;
            Field { point_bytes: field.point_bytes(), launch, to: array, from: array }
        };
        let mut fields: Vec<_> = options.fields.iter().enumerate().map(field).collect();
        fields.retain(|field| field.point_bytes != 0);
        let transfers = pattern.as_ref().map_or(Vec::new(), |pattern| pattern.receives.clone());
        let patterns =
            pattern.map(|it| vec![if fields.is_empty() { Pattern::default() } else { it }]);
        let HaloOptions { receive, sms, .. } = *options;
        let settings = Settings { fields, receive, is_split: true, is_timed: false, sms };
        let regions = RegionExchange::new(comm, team, settings, patterns)?;
        let neighbour = |transfer: &Transfer| Neighbour {
            member: team.rank_of(transfer.peer).expect("a pattern links only members"),
            points: transfer.points(),
            is_in_place: !regions.unpacks(0, transfer.peer),
        };
        let neighbours = transfers.iter().map(neighbour).collect();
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
            refuse!("the plan has {} fields, but {} were given", self.fields.len(), windows.len());
        }
        let used = |number: usize| {
            let start = windows[number].untyped().as_ptr().addr();
            start..start + self.points * self.fields[number].point_bytes()
        };
        for (number, (&window, field)) in windows.iter().zip(&self.fields).enumerate() {
            let size = window.element_size();
            let planned = field.element_size;
            if size != planned {
                refuse!(
                    "field {number} has elements of {size} bytes, but the plan's have {planned}"
                );
            }
            if let Some(first) =
                windows[..number].iter().position(|it| std::ptr::addr_eq(*it, window))
            {
                refuse!("fields {first} and {number} are the same window");
            }
            if let Some(first) = (0..number).find(|&it| overlap(&used(it), &used(number))) {
                refuse!("fields {first} and {number} overlap in memory");
            }
            self.lengths.check(format_args!("field {number}"), window, field.point_bytes())?;
        }
        Ok(())
    }
}

/// Members may differ in whether they split an exchange, so its description does not say.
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
    /// Until the wait has been queued.
    stream: Option<&'a Stream>,
}

impl PendingHalo<'_> {
    /// Queues the second half of the exchange, after which the halo is filled. `stream` need not be
    /// the one that started it.
    pub fn wait(mut self, stream: &Stream) -> Result<()> {
        self.stream = None;
        queue(self.regions, stream, Phase::Receive, &self.fields)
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
