//! The generic form of the MoE plan, whose buffers' types the compiler checks.

use super::handles::{Combining, Dispatched, Dispatching};
use super::options::MoeOptions;
use super::plan::UntypedMoe;
use gin_device::{Bf16, F8E4M3, Pod};
use gin_host::{Buffer, Communicator, DataType, Result, Stream, Team};
use std::marker::PhantomData;
use std::ops::Range;

/// The part of [`TokenFormat`] that other crates can neither use nor implement.
mod sealed {
    pub trait Format {
        const DATA_TYPE: gin_host::DataType;
    }
}

/// The form in which experts get their tokens: [`Bf16`], or [`F8E4M3`] with a scale for each 128 channels.
pub trait TokenFormat: Pod + sealed::Format {}

impl TokenFormat for Bf16 {}
impl TokenFormat for F8E4M3 {}

impl sealed::Format for Bf16 {
    const DATA_TYPE: DataType = DataType::Bf16;
}

impl sealed::Format for F8E4M3 {
    const DATA_TYPE: DataType = DataType::F8E4M3;
}

/// The all-to-all of a mixture of experts. [`dispatch`](Self::dispatch) takes BF16 tokens to their
/// experts as `T`, and [`combine`](Self::combine) brings back the weighted sums of the experts' outputs.
///
/// Every member makes the same calls in the same order, and they run one after another.
/// Each local expert `e` then has `counts()[e]` rows, from row `offsets()[e]` on. To have two batches
/// under way, make two plans.
pub struct Moe<T> {
    untyped: UntypedMoe,
    format: PhantomData<T>,
}

impl<T: TokenFormat> Moe<T> {
    /// Collective among all ranks of `comm`, each of which gives its own team. The members have the
    /// experts in order, and if these do not divide evenly, the first members have one more.
    pub fn new(comm: &Communicator, team: &Team, options: &MoeOptions) -> Result<Self> {
        let untyped = UntypedMoe::new(comm, team, options, T::DATA_TYPE)?;
        Ok(Self { untyped, format: PhantomData })
    }

    /// Queues the dispatch of this rank's `count` tokens. `tokens` has a row of `hidden` for each, and
    /// `topk_ids` a row of `topk` experts, where -1 is none.
    ///
    /// An id that is out of range, or more tokens than the capacity, is an error of the stream on the
    /// rank that finds it. Those tokens are left out, and the plan stays usable.
    pub fn dispatch(
        &self,
        stream: &Stream,
        tokens: &Buffer<Bf16>,
        topk_ids: &Buffer<i32>,
        count: usize,
    ) -> Result<Dispatched> {
        self.untyped.dispatch(stream, tokens, topk_ids, count)
    }

    /// The first half of a [`dispatch`](Self::dispatch), after which its arguments may be changed and
    /// the network works with no SM. In decode, after a combine, it waits for no other member.
    pub fn dispatch_send(
        &self,
        stream: &Stream,
        tokens: &Buffer<Bf16>,
        topk_ids: &Buffer<i32>,
        count: usize,
    ) -> Result<Dispatching> {
        self.untyped.dispatch_send(stream, tokens, topk_ids, count)
    }

    /// The second half of a [`dispatch`](Self::dispatch).
    pub fn dispatch_receive(&self, stream: &Stream, sent: &Dispatching) -> Result<Dispatched> {
        self.untyped.dispatch_receive(stream, sent)
    }

    /// Queues the combine of a dispatch. `outputs` has the experts' rows, laid out as they were
    /// received, and `topk_weights` a weight for each id. `sums` gets a row of `hidden` for each token.
    ///
    /// Each sum is accumulated in `f32`, in the order of the token's ids. In prefill, another node's part
    /// of it is summed there in the same way, rounded to BF16, and added at its first id.
    pub fn combine(
        &self,
        stream: &Stream,
        outputs: &Buffer<Bf16>,
        topk_weights: &Buffer<f32>,
        dispatched: &Dispatched,
        sums: &Buffer<Bf16>,
    ) -> Result<()> {
        self.untyped.combine(stream, outputs, topk_weights, dispatched, sums)
    }

    /// The first half of a [`combine`](Self::combine), after which its arguments may be changed, but for the
    /// plan's own [`outputs`](Self::outputs). It waits for other members only in prefill across nodes.
    pub fn combine_send(
        &self,
        stream: &Stream,
        outputs: &Buffer<Bf16>,
        topk_weights: &Buffer<f32>,
        dispatched: &Dispatched,
    ) -> Result<Combining> {
        self.untyped.combine_send(stream, outputs, topk_weights, dispatched)
    }

    /// The second half of a [`combine`](Self::combine).
    pub fn combine_receive(
        &self,
        stream: &Stream,
        sent: &Combining,
        sums: &Buffer<Bf16>,
    ) -> Result<()> {
        self.untyped.combine_receive(stream, sent, sums)
    }

    /// Leaves the members with those world `ranks` out from now on, such as those of
    /// [`failed_ranks`](Communicator::failed_ranks). Tokens lose their experts, as [`lost`](Self::lost) shows.
    ///
    /// Every other member calls this with the same ranks between the same two steps, once its stream
    /// has been synchronised. It needs no word from any rank. Ranks outside the team are ignored.
    /// The next call waits for all members, even where it otherwise would not. If their lists differ,
    /// it fails with [`Mismatch`](gin_host::ErrorKind::Mismatch).
    pub fn mask(&mut self, ranks: &[usize]) -> Result<()> {
        self.untyped.mask(ranks)
    }

    /// The experts that this rank has.
    pub fn local_experts(&self) -> Range<usize> {
        self.untyped.local_experts()
    }

    /// The rows of [`received`](Self::received) and [`outputs`](Self::outputs).
    pub fn rows(&self) -> usize {
        self.untyped.rows()
    }

    /// The elements of such a row: the hidden size, rounded up to a multiple of 16. Tokens are padded with zeros.
    pub fn pitch(&self) -> usize {
        self.untyped.pitch()
    }

    /// The tokens for this rank's experts, in no particular order within an expert. An expert gets a
    /// token once, however often the token names it. They last until this rank starts its next call.
    pub fn received(&self) -> &Buffer<T> {
        self.untyped.received().typed().expect("the plan was made for elements of type `T`")
    }

    /// With FP8, each row's scales, one for each 128 channels or part of that. A channel's value is its
    /// element times its scale.
    pub fn scales(&self) -> &Buffer<f32> {
        self.untyped.scales()
    }

    /// For each row, the member that sent it and the token's index there.
    pub fn origins(&self) -> &Buffer<[u32; 2]> {
        self.untyped.origins()
    }

    /// How many rows each local expert has.
    pub fn counts(&self) -> &Buffer<u32> {
        self.untyped.counts()
    }

    /// Each local expert's first row. In decode they never change.
    pub fn offsets(&self) -> &Buffer<u32> {
        self.untyped.offsets()
    }

    /// Room for the experts' outputs, row for row. Giving this to [`combine`](Self::combine) saves a
    /// copy. Peers read it, so write it only between a dispatch and its combine.
    pub fn outputs(&self) -> &Buffer<Bf16> {
        self.untyped.outputs()
    }

    /// After a combine, how many of each token's ids are missing from its sum: because their expert was
    /// masked, was full, or does not exist.
    pub fn lost(&self) -> &Buffer<u32> {
        self.untyped.lost()
    }

    /// The device memory that the plan takes on this rank, less its small tables.
    pub fn bytes(&self) -> usize {
        self.untyped.bytes()
    }
}

impl<T> std::fmt::Debug for Moe<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.untyped.fmt(f)
    }
}
