//! The plan for transposes, and its calls.

use super::layout::{Axis, Transpose};
use super::options::PencilOptions;
use super::report::{TransposeReport, TransposeTimes};
use crate::element::ElementType;
use crate::plan::check_members_agree;
use crate::ranges::{addresses, overlap};
use crate::regions::{
    Domain, Field, Phase, Receive, RegionExchange, RequiredLengths, Settings, Transfer,
};
use gin_base::fail;
use gin_host::{Communicator, DataType, Result, Stream, Team, UntypedWindow};
use gin_region_kernels::tables::state::SAMPLES;

const AXES: [Axis; 3] = [Axis::X, Axis::Y, Axis::Z];

/// [`Pencils`](crate::Pencils) whose element type is known only at run time, as in a binding to another
/// language. Its windows have been made of such elements, of their single numbers, or of bytes.
pub struct UntypedPencils {
    /// It has a pattern for each of [`Transpose::ALL`].
    regions: RegionExchange,
    options: PencilOptions,
    element: ElementType,
    member: usize,
    /// By axis.
    lengths: [RequiredLengths; 3],
    /// By transpose, the points that go to other ranks.
    points_sent: [usize; 4],
}

impl UntypedPencils {
    /// As [`Pencils::new`](crate::Pencils::new), for elements of `components` numbers of `data_type`. A
    /// complex number has two.
    pub fn new(
        comm: &Communicator,
        team: &Team,
        options: &PencilOptions,
        data_type: DataType,
        components: usize,
    ) -> Result<Self> {
        Self::for_element(comm, team, options, ElementType::array(data_type, components))
    }

    pub(super) fn for_element(
        comm: &Communicator,
        team: &Team,
        options: &PencilOptions,
        element: ElementType,
    ) -> Result<Self> {
        let PencilOptions { layout, in_place, report, sms } = *options;
        let size = element.size();
        let common =
            format!("{layout:?}, in_place: {in_place}, {size}-byte elements of type {element}");
        check_members_agree(comm, team, "`Pencils`", common, layout.check(team.size(), size))?;

        let patterns = Transpose::ALL.map(|transpose| layout.pattern(transpose, team));
        let points_sent = patterns.each_ref().map(|pattern| {
            let to_others = pattern.sends.iter().filter(|transfer| transfer.peer != comm.rank());
            to_others.map(Transfer::points).sum()
        });
        let settings = Settings {
            fields: vec![Field { point_bytes: size, launch: 0, to: 0, from: 1 }],
            receive: if in_place { Receive::Packed } else { Receive::Auto },
            is_split: false,
            is_timed: report,
            sms,
        };
        let lengths = AXES.map(|axis| {
            let points = (0..team.size()).map(|member| layout.pencil(axis, member).len());
            RequiredLengths::new(team, points)
        });
        let regions = RegionExchange::new(comm, team, settings, Ok(patterns.into()))?;
        Ok(Self { regions, options: *options, element, member: team.rank(), lengths, points_sent })
    }

    /// As [`Pencils::pencil`](crate::Pencils::pencil).
    pub fn pencil(&self, axis: Axis) -> Domain<3> {
        self.options.layout.pencil(axis, self.member)
    }

    /// As [`Pencils::max_len`](crate::Pencils::max_len). It counts whole elements.
    pub fn max_len(&self) -> usize {
        AXES.map(|axis| self.pencil(axis).len()).into_iter().fold(0, usize::max)
    }

    /// As [`Pencils::transpose`](crate::Pencils::transpose).
    pub fn transpose(
        &self,
        stream: &Stream,
        transpose: Transpose,
        to: &UntypedWindow,
        from: &UntypedWindow,
    ) -> Result<()> {
        let input = transpose.input();
        let output = transpose.output();
        for (role, axis, window) in [("input", input, from), ("output", output, to)] {
            let name = format_args!("the {role} of {transpose}");
            self.element.len_of(window, name)?;
            self.lengths[axis as usize].check(name, window, self.element.size())?;
        }
        let is_in_place = std::ptr::eq(to, from);
        if is_in_place && !self.options.in_place {
            fail!(
                InvalidInput,
                "{transpose} was given one window as its input and its output, which needs `in_place`"
            );
        }
        let used = |axis, window: &UntypedWindow| {
            addresses(window, self.pencil(axis).len() * self.element.size())
        };
        if !self.options.in_place && overlap(&used(input, from), &used(output, to)) {
            fail!(
                InvalidInput,
                "the input and the output of {transpose} overlap, which needs `in_place`"
            );
        }
        // If the two pencils are equal, this rank has no peers, and each point is already in its place.
        let is_done = is_in_place && self.pencil(input) == self.pencil(output);
        let phase = if is_done { Phase::Skip } else { Phase::Both };
        let to_id = to.id();
        let from_id = from.id();
        let description =
            format_args!("`transpose` {transpose} from window {from_id} to window {to_id}");
        self.regions.queue(stream, transpose as usize, phase, &[to, from], description)
    }

    /// As [`Pencils::report`](crate::Pencils::report).
    pub fn report(&self) -> Result<TransposeReport> {
        if !self.options.report {
            fail!(InvalidInput, "the plan was made without `report`");
        }
        let mut sums = [[0; 3]; 4];
        for (number, sums) in sums.iter_mut().enumerate() {
            self.regions.state(number).read(SAMPLES, sums)?;
        }
        Ok(TransposeReport(Transpose::ALL.map(|transpose| {
            let bytes = self.points_sent[transpose as usize] * self.element.size();
            TransposeTimes::new(transpose, bytes, sums[transpose as usize])
        })))
    }

    /// As [`Pencils::reset_report`](crate::Pencils::reset_report).
    pub fn reset_report(&self) -> Result<()> {
        for transpose in Transpose::ALL {
            self.regions.state(transpose as usize).write(SAMPLES, &[0; 3])?;
        }
        Ok(())
    }

    /// As [`Pencils::staging_bytes`](crate::Pencils::staging_bytes).
    pub fn staging_bytes(&self) -> usize {
        self.regions.staging_bytes()
    }
}

impl std::fmt::Debug for UntypedPencils {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pencils({:?})", self.options)
    }
}
