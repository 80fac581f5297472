"""DeepEP's low-latency mode, on decode plans."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeAlias

import torch

from .._native import Combining, Communicator, Dispatched, Dispatching, Moe
from ._runtime import is_set

Received: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Hook = Callable[[], None]
ScaleFormat = Literal["f32", "power_of_two", "ue8m0"]


class Shape(NamedTuple):
    """The arguments of a dispatch that decide its plan. There are no scales in BF16."""

    hidden: int
    topk: int
    tokens: int
    experts: int
    scale_format: ScaleFormat | None


class Slot:
    """A plan for one batch at a time, with its memory in DeepEP's shapes."""

    def __init__(self, comm: Communicator, shape: Shape, is_ordered: bool, masks_failures: bool) -> None:
        is_fp8 = shape.scale_format is not None
        self.moe = moe = Moe(
            comm,
            tokens=shape.tokens,
            hidden=shape.hidden,
            topk=shape.topk,
            experts=shape.experts,
            dtype="float8_e4m3fn" if is_fp8 else "bfloat16",
            scale_format=shape.scale_format or "f32",
            scales_by_column=is_fp8,
            ordered=is_ordered,
            mask_failures=masks_failures,
        )
        self.shape = shape
        self.is_ordered = is_ordered
        self.ranks = comm.world_size
        experts = len(moe.local_experts)
        rows = self.ranks * shape.tokens

        def by_expert(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.view(experts, -1, tensor.shape[-1])[:, :rows]

        self.received = by_expert(moe.received)[..., : shape.hidden]
        self.outputs = by_expert(moe.outputs)[..., : shape.hidden]
        self.origins = by_expert(moe.origins)
        self.scales = moe.scales.transpose(1, 2)[:, :rows] if is_fp8 else None
        self.counts = moe.counts
        self.outputs_shape = self.outputs.shape
        self.has_padding = self.outputs.numel() != moe.outputs.numel()
        # The number of its latest dispatch among the buffer's.
        self.turn = 0
        # Whether that dispatch has yet to be combined, and whether a hook has yet to be called.
        self.is_open = False
        self.awaits_hook = False
        # What a dispatch returns, and the versions that the tensors had when that was made.
        self._results: tuple[Received, torch.Tensor] = (self.received, self.counts)
        self._versions = (-1, -1, -1)

    def results(self) -> tuple[Received, torch.Tensor]:
        """The rows and their counts, as tensor objects that are the caller's to change.

        SGLang empties those that it is done with. Any such change shows in the version, which they share with
        the slot's own tensors, so only then are new ones made.
        """
        scales = self.scales
        versions = (self.received._version, self.counts._version, 0 if scales is None else scales._version)
        if versions != self._versions:
            rows = self.received.detach()
            self._results = (rows if scales is None else (rows, scales.detach()), self.counts.detach())
            self._versions = versions
        return self._results

    def is_used(self) -> torch.Tensor:
        """For each expert and row, whether it holds a token."""
        return torch.arange(self.origins.shape[1], device=self.counts.device) < self.counts[:, None]

    def token_numbers(self) -> torch.Tensor:
        """For each expert and row, its token's number among all ranks', or one past the last if unused."""
        source, token = self.origins.long().unbind(-1)
        return torch.where(self.is_used(), source * self.shape.tokens + token, self.origins.shape[1])

    def source_ranges(self) -> torch.Tensor:
        """For each expert and source rank, its first row in the high half and its count in the low half."""
        if not self.is_ordered:
            raise RuntimeError("a source's rows are adjacent only with GIN_DEEP_EP_ORDERED=1")
        sources = self.token_numbers() // self.shape.tokens
        counts = sources.new_zeros((sources.shape[0], self.ranks + 1))
        counts = counts.scatter_add_(1, sources, torch.ones_like(sources))[:, :-1]
        return (counts.cumsum(1) - counts) << 32 | counts


class Handle:
    """A low-latency dispatch, which is indexed as DeepEP's tuple is. Its two `receive_*` methods are the hooks."""

    dispatched: Dispatched | None = None
    # The first half of a call whose hook is due, and the tensor that the hook writes.
    dispatching: tuple[Dispatching, torch.Tensor | None] | None = None
    combining: tuple[Combining, torch.Tensor] | None = None
    # Once it has been dispatched again: the tokens that the caller's rows have, and for each of the slot's rows
    # the caller's.
    first_tokens: torch.Tensor | None = None
    order: torch.Tensor | None = None

    def __init__(self, slot: Slot, ids: torch.Tensor) -> None:
        self.slot = slot
        self.turn = slot.turn
        self.ids = ids
        # How often they have been changed in place, where torch counts that.
        self.ids_version = None if ids.is_inference() else ids._version

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: int | slice) -> object:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return tuple(self[each] for each in chosen)
        slot = self.slot
        if chosen >= 2:
            return (slot.shape.tokens, slot.shape.hidden, slot.shape.experts)[chosen - 2]
        if self.dispatched is None or self.turn != slot.turn or self.order is not None:
            raise RuntimeError("a handle's tensors can be read only between its dispatch and its combine")
        return slot.origins[..., 1].clone() if chosen == 0 else slot.source_ranges()

    def receive_dispatch(self) -> None:
        if self.dispatching is None:
            raise RuntimeError("the hook has been called already")
        sent, statistics = self.dispatching
        slot = self.slot
        self.dispatched = slot.moe.dispatch_receive(sent)
        self.dispatching = None
        slot.awaits_hook = False
        if statistics is not None:
            statistics.add_(slot.counts)

    def receive_combine(self) -> None:
        if self.combining is None:
            raise RuntimeError("the hook has been called already")
        slot = self.slot
        slot.moe.combine_receive(*self.combining)
        self.combining = None
        slot.awaits_hook = slot.is_open = False

    def weights_for(self, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The `weights` of a combine whose `ids` are not the dispatch's own, but may only leave some out."""
        if ids.shape != self.ids.shape:
            raise ValueError(f"`topk_idx` has the shape {list(ids.shape)}, not {list(self.ids.shape)}")
        is_left_out = ids < 0
        has_originals = self.ids_version is None or self.ids_version == self.ids._version
        # A graph is spared the check, which would be four more kernels in each replay.
        if has_originals and not (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
            is_followed = (is_left_out | (ids == self.ids)).all()
            torch._assert_async(is_followed, "each id of a combine must be its dispatch's, or -1")
        return weights.masked_fill(is_left_out, 0)


class LowLatency:
    """The plans of a buffer's low-latency calls: for each shape one, or two if two batches overlap.

    A dispatch takes the first plan that is free. It does not alternate, since ranks may replay different graphs
    in one step, and those must all start with the same plan.
    """

    def __init__(self, comm: Communicator, masks_failures: bool) -> None:
        self.comm = comm
        self.masks_failures = masks_failures
        self.is_ordered = is_set("GIN_DEEP_EP_ORDERED")
        self.slots: dict[tuple[int, int, int, int, ScaleFormat | None], list[Slot]] = {}
        self.masked: list[int] = []
        # Those of them that are running and that the caller has unmasked, which no plan can follow.
        self.unmasked: set[int] = set()
        self.turns = 0

    def dispatch(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        tokens: int,
        experts: int,
        scale_format: ScaleFormat | None,
        statistics: torch.Tensor | None,
        has_hook: bool,
    ) -> Handle:
        """Queues a dispatch, or with a hook its first half."""
        if self.unmasked:
            ranks = sorted(self.unmasked)
            raise NotImplementedError(
                f"the masked ranks {ranks} cannot come back; mask them, or make a new buffer"
            )
        shape = (x.shape[-1], ids.shape[-1], tokens, experts, scale_format)
        slots = self.slots.get(shape)
        slot = slots[0] if slots and not slots[0].is_open else self._find_slot(Shape(*shape))
        if statistics is not None and statistics.shape != slot.counts.shape:
            raise ValueError(f"the statistics need an element for each of {len(slot.counts)} local experts")

        if has_hook:
            sent = slot.moe.dispatch_send(x, ids)
            handle = self._open(slot, ids)
            handle.dispatching = (sent, statistics)
            slot.awaits_hook = True
        else:
            dispatched = slot.moe.dispatch(x, ids)
            handle = self._open(slot, ids)
            handle.dispatched = dispatched
            if statistics is not None:
                statistics.add_(slot.counts)
        return handle

    def combine(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        handle: Handle,
        zero_copy: bool,
        out: torch.Tensor | None,
        has_hook: bool,
    ) -> torch.Tensor:
        """Queues a combine, or with a hook its first half."""
        if x.shape != handle.slot.outputs_shape:
            raise ValueError(f"`x` has the shape {list(x.shape)}, not {list(handle.slot.outputs_shape)}")
        if ids is not handle.ids or (handle.ids_version is not None and ids._version != handle.ids_version):
            weights = handle.weights_for(ids, weights)
        dispatched = self._prepare_combine(handle)
        slot = handle.slot
        moe = slot.moe
        if handle.order is not None:
            experts = torch.arange(x.shape[0], device=x.device)[:, None]
            x = (slot.outputs if zero_copy else x)[experts, handle.order]
            zero_copy = False
        if slot.has_padding and not zero_copy:
            slot.outputs.copy_(x)
            zero_copy = True
        outputs = moe.outputs if zero_copy else x

        if not has_hook:
            out = moe.combine(outputs, weights, dispatched, out)
            handle.dispatched = None
            slot.is_open = False
            return out

        # The plan sees `out` only in the second half, when it is too late to refuse it.
        shape = (dispatched.tokens, slot.shape.hidden)
        sums = x.new_empty(shape) if out is None else out
        if out is not None and not (
            out.shape == shape and out.dtype == torch.bfloat16 and out.is_contiguous()
        ):
            raise ValueError(
                f"`out` has the shape {list(out.shape)}, but must be contiguous BF16 of {list(shape)}"
            )
        handle.combining = (moe.combine_send(outputs, weights, dispatched), sums)
        handle.dispatched = None
        slot.awaits_hook = True
        return sums

    def outputs(self, handle: Handle) -> torch.Tensor:
        """The memory that the next combine of `handle` can read in place."""
        self._prepare_combine(handle)
        return handle.slot.outputs.detach()

    def mask(self, rank: int) -> None:
        """Leaves `rank` out of all later calls."""
        if rank == self.comm.rank:
            raise ValueError(f"rank {rank} cannot mask itself")
        for slots in self.slots.values():
            for slot in slots:
                slot.moe.mask([rank])
        if rank not in self.masked:
            self.masked.append(rank)
        self.unmasked.discard(rank)

    def unmask(self, ranks: Iterable[int]) -> None:
        """Only a dispatch refuses this, since vLLM clears all masks and then sets them again."""
        self.unmasked |= set(ranks) & set(self.masked) - set(self.comm.failed_ranks())

    def query_masks(self, status: torch.Tensor) -> None:
        """Queues the storing of a 1 for each rank that the host or any plan's kernels have masked."""
        status.zero_()
        for slots in self.slots.values():
            for slot in slots:
                status.logical_or_(slot.moe.masked)
        if not self.slots:
            for rank in self.masked:
                status[rank] = 1

    def _open(self, slot: Slot, ids: torch.Tensor) -> Handle:
        self.turns += 1
        slot.turn = self.turns
        slot.is_open = True
        return Handle(slot, ids)

    def _find_slot(self, shape: Shape, other_than: Slot | None = None) -> Slot:
        """A free slot, or a new one, or else the one whose batch is the oldest."""
        if shape.experts % self.comm.world_size != 0:
            raise ValueError(f"{self.comm.world_size} ranks cannot share {shape.experts} experts evenly")
        slots = self.slots.get(shape, [])
        for slot in slots:
            if not slot.is_open and slot is not other_than:
                return slot
        if len(slots) < 2:
            # No plan can be made once a rank has failed.
            count = 2 if self.masks_failures else 1
            made = [Slot(self.comm, shape, self.is_ordered, self.masks_failures) for _ in range(count)]
            for slot in made:
                for rank in self.masked:
                    slot.moe.mask([rank])
            self.slots[shape] = slots + made
            return made[0]
        candidates = [slot for slot in slots if not slot.awaits_hook and slot is not other_than]
        if not candidates:
            raise RuntimeError("at most two batches can be in flight, and their hooks have not been called")
        return min(candidates, key=lambda slot: slot.turn)

    def _prepare_combine(self, handle: Handle) -> Dispatched:
        """The plan's handle for a combine. A plan combines once, so a second combine needs a new dispatch."""
        if handle.turn != handle.slot.turn:
            raise RuntimeError("a later dispatch has replaced this handle's batch")
        if handle.dispatched is not None:
            return handle.dispatched
        if handle.slot.awaits_hook:
            raise RuntimeError("the hook of this handle's last call has not been called")

        # It goes to the other slot, since peers must not overwrite this one's origins before they are read.
        if handle.first_tokens is None:
            handle.first_tokens = handle.slot.token_numbers()
        slot = self._find_slot(handle.slot.shape, other_than=handle.slot)
        no_tokens = slot.outputs.new_zeros((handle.ids.shape[0], slot.shape.hidden))
        dispatched = slot.moe.dispatch(no_tokens, handle.ids)
        handle.turn = self._open(slot, handle.ids).turn
        handle.slot = slot
        handle.dispatched = dispatched

        experts, rows = handle.first_tokens.shape
        row_numbers = torch.arange(rows, device=no_tokens.device).expand(experts, rows)
        row_of_token = row_numbers.new_zeros((experts, rows + 1)).scatter_(
            1, handle.first_tokens, row_numbers
        )
        handle.order = row_of_token.gather(1, slot.token_numbers())
        return dispatched
