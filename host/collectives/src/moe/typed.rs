//! The generic form of the MoE plan, whose buffers' types the compiler checks.

use super::copy_rows::RowCopies;
use super::handles::{Combining, Dispatched, Dispatching};
use super::inputs::{Tokens, TopK};
use super::options::MoeOptions;
use super::plan::UntypedMoe;
use gin_device::{Bf16, F8E4M3, Pod};
use gin_host::{Buffer, Communicator, DataType, Result, Stream, Team, Window};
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

    /// A [`dispatch`](Self::dispatch) whose arguments may have other forms: FP8 tokens, `i64` ids, weights
    /// or a saved routing. Each member may choose the forms of its tokens and of its ids for itself.
    pub fn dispatch_with(&self, stream: &Stream, tokens: Tokens, topk: TopK) -> Result<Dispatched> {
        self.untyped.dispatch_with(stream, tokens, topk)
    }

    /// The first half of a [`dispatch_with`](Self::dispatch_with).
    pub fn dispatch_send_with(
        &self,
        stream: &Stream,
        tokens: Tokens,
        topk: TopK,
    ) -> Result<Dispatching> {
        self.untyped.dispatch_send_with(stream, tokens, topk)
    }

    /// The second half of a [`dispatch`](Self::dispatch).
    pub fn dispatch_receive(&self, stream: &Stream, sent: &Dispatching) -> Result<Dispatched> {
        self.untyped.dispatch_receive(stream, sent)
    }

    /// Queues the saving of a dispatch's routing, before its combine. `routing` has at least
    /// [`routing_len`](Self::routing_len) words, and the plan is [`ordered`](MoeOptions::ordered).
    ///
    /// A later dispatch of [`TopK::saved`] sends its tokens to the same rows. Every member then gives the
    /// routing that it saved from the same dispatch, or all their streams report an error.
    pub fn save_routing(
        &self,
        stream: &Stream,
        dispatched: &Dispatched,
        routing: &Buffer<u32>,
    ) -> Result<()> {
        self.untyped.save_routing(stream, dispatched, routing)
    }

    /// The words of a saved routing for `count` tokens.
    pub fn routing_len(&self, count: usize) -> usize {
        self.untyped.routing_len(count)
    }

    /// Queues a dispatch along a saved `routing` for `count` tokens that moves no tokens, so that a combine
    /// can follow. It leaves [`received`](Self::received) as it is.
    pub fn resume(
        &self,
        stream: &Stream,
        routing: &Buffer<u32>,
        count: usize,
    ) -> Result<Dispatched> {
        self.untyped.resume(stream, routing, count)
    }

    /// Queues one launch that copies the rows of the latest dispatch to the caller's buffers, each to the same
    /// row there. It reads only the rows that hold tokens, and the stream reports it if those do not fit.
    pub fn copy_rows(&self, stream: &Stream, to: RowCopies) -> Result<()> {
        self.untyped.copy_rows(stream, to)
    }

    /// Queues the combine of a dispatch. `outputs` has the experts' rows, laid out as they were
    /// received, and `topk_weights` a weight for each id. `sums` gets a row of `hidden` for each token.
    /// In prefill and by rank, `outputs` may end after the last row that holds a token, but has at least one row.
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

    /// A [`combine`](Self::combine) that adds each of a token's rows once, with no weight. It is the only
    /// combine in the layout by rank, and in either layout it is the backward pass of a dispatch.
    pub fn combine_unweighted(
        &self,
        stream: &Stream,
        outputs: &Buffer<Bf16>,
        dispatched: &Dispatched,
        sums: &Buffer<Bf16>,
    ) -> Result<()> {
        self.untyped.combine_unweighted(stream, outputs, dispatched, sums)
    }

    /// A [`combine`](Self::combine) whose `outputs` the members read where they lie, in any window that
    /// [`swap_outputs`](Self::swap_outputs) would take. With no weights it is a
    /// [`combine_unweighted`](Self::combine_unweighted).
    ///
    /// Every member gives the same window, or the call fails with [`Mismatch`](gin_host::ErrorKind::Mismatch).
    /// The window must not change until the plan's next dispatch has been received.
    pub fn combine_in_place(
        &self,
        stream: &Stream,
        outputs: &Window<Bf16>,
        topk_weights: Option<&Buffer<f32>>,
        dispatched: &Dispatched,
        sums: &Buffer<Bf16>,
    ) -> Result<()> {
        let weights = topk_weights.map(Buffer::untyped);
        self.untyped.combine_in_place(stream, outputs.untyped(), weights, dispatched, sums)
    }

    /// The first half of a [`combine_unweighted`](Self::combine_unweighted).
    pub fn combine_send_unweighted(
        &self,
        stream: &Stream,
        outputs: &Buffer<Bf16>,
        dispatched: &Dispatched,
    ) -> Result<Combining> {
        self.untyped.combine_send_unweighted(stream, outputs, dispatched)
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
    /// has been synchronised. It needs no word from any rank. Ranks outside the team are ignored. In a team that spans
    /// nodes, a rank that is still running is refused while a dispatch's outputs are due.
    ///
    /// The next call waits for all members, even where it otherwise would not. If their lists differ,
    /// it fails with [`Mismatch`](gin_host::ErrorKind::Mismatch).
    pub fn mask(&mut self, ranks: &[usize]) -> Result<()> {
        self.untyped.mask(ranks)
    }

    /// Makes `window` the plan's [`outputs`](Self::outputs), and leaves the earlier ones in its place. So a combine
    /// can read any window in place, such as one on the application's own memory. It needs `rows()` rows of
    /// `pitch()` on each member.
    ///
    /// It waits for nothing, and graphs keep the window that they were captured with. Every member swaps in the same
    /// window before the same combine. Otherwise that fails with [`Mismatch`](gin_host::ErrorKind::Mismatch).
    pub fn swap_outputs(&mut self, window: &mut Window<Bf16>) -> Result<()> {
        self.untyped.swap_outputs(window)
    }

    /// Limits the SMs of this rank's later calls, to at most those that the plan was made with.
    pub fn set_sms(&mut self, sms: usize) -> Result<()> {
        self.untyped.set_sms(sms)
    }

    /// Whether a token [crosses once](MoeOptions::cross_once) to each member of its node.
    pub fn crosses_once(&self) -> bool {
        self.untyped.crosses_once()
    }

    /// Says which expert each of the plan's [slots](MoeOptions::expert_slots) holds from now on, or -1 for
    /// none. Every expert needs a slot. Tokens take turns among an expert's slots on members that are not masked.
    ///
    /// It is called as [`mask`](Self::mask) is, by every member with the same map, and it applies to graphs that
    /// were captured earlier. If the maps differ, the next call fails with [`Mismatch`](gin_host::ErrorKind::Mismatch).
    pub fn set_expert_map(&mut self, experts: &[i32]) -> Result<()> {
        self.untyped.set_expert_map(experts)
    }

    /// The expert in each slot, or -1. It is empty if the plan has no slots. At first, each member has the
    /// experts that it would have without a map.
    pub fn expert_map(&self) -> &[i32] {
        self.untyped.expert_map()
    }

    /// The experts that this rank has, or with an [`expert_map`](Self::expert_map) its slots.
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

    /// The tokens for this rank's experts, whose order within an expert varies unless the plan is
    /// [`ordered`](MoeOptions::ordered). An expert gets a token once, however often the token names it.
    /// They last until this rank starts its next call.
    pub fn received(&self) -> &Buffer<T> {
        self.untyped.received().typed().expect("the plan was made for elements of type `T`")
    }

    /// With FP8, each row's scales, one for each 128 channels or part of that. A channel's value is its
    /// element times its scale. It is empty with [`Ue8m0`](super::ScaleFormat::Ue8m0).
    pub fn scales(&self) -> &Buffer<f32> {
        self.untyped.scales()
    }

    /// With [`Ue8m0`](super::ScaleFormat::Ue8m0), each row's scales, with a word for each 512 channels or part of that.
    pub fn packed_scales(&self) -> &Buffer<u32> {
        self.untyped.packed_scales()
    }

    /// The distance between one row's words of scales, which is 1 unless they are stored
    /// [by column](MoeOptions::scales_by_column). With a stride of `s` and `w` words to a row, word `i` of row
    /// `r` is at `r / s * s * w + i * s + r % s`.
    pub fn scale_stride(&self) -> usize {
        self.untyped.scale_stride()
    }

    /// For each row, the member that sent it and the token's index there.
    pub fn origins(&self) -> &Buffer<[u32; 2]> {
        self.untyped.origins()
    }

    /// How many rows each local expert has, or in the layout by rank how many came from each member.
    pub fn counts(&self) -> &Buffer<u32> {
        self.untyped.counts()
    }

    /// The first row of each of those. By expert, they never change in decode.
    pub fn offsets(&self) -> &Buffer<u32> {
        self.untyped.offsets()
    }

    /// How many tokens each local expert has. By rank, it counts the [`row_ids`](Self::row_ids) that name the expert.
    pub fn expert_counts(&self) -> &Buffer<u32> {
        self.untyped.expert_counts()
    }

    /// In the layout by rank, `topk` ids for each row. They count from this rank's first expert, and are -1
    /// for other ranks' experts and in rows that hold no token. Do not write to them or to their weights.
    pub fn row_ids(&self) -> &Buffer<i32> {
        self.untyped.row_ids()
    }

    /// In the layout by rank, the weight of each of the [`row_ids`](Self::row_ids), which is zero where that
    /// is -1. By expert with [`send_weights`](MoeOptions::send_weights), one weight for each row.
    pub fn row_weights(&self) -> &Buffer<f32> {
        self.untyped.row_weights()
    }

    /// Room for the experts' outputs, row for row. Giving this to [`combine`](Self::combine) saves a
    /// copy. Peers read it, so write it only between a dispatch and its combine.
    pub fn outputs(&self) -> &Buffer<Bf16> {
        self.untyped.outputs()
    }

    /// After a combine, how many of each token's ids are missing from its sum: because their expert was
    /// masked, was full, or does not exist. By rank, all its ids on one member count as one.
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
