"""Dispatch and combine with packed rows, which DeepEP's normal mode and its `ElasticBuffer` share.

The results are copies, and each dispatch saves its routing. So one plan serves any number of batches in flight.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from .._native import Communicator, Dispatched, Moe
from ._low_latency import Received, ScaleFormat

Bias: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None

# What the all-to-all that returns the weights may use. They are a thousandth of the rows' bytes.
WEIGHT_SMS = 8
WEIGHT_SCRATCH_BYTES = 8 << 20


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Layout(NamedTuple):
    """What decides which row a token goes to."""

    topk: int
    experts: int
    # Whether there is a row for each token and expert. Otherwise there is one for each token and rank.
    is_expanded: bool = False
    # The multiple at which each expert's rows start, if they are expanded.
    alignment: int = 1


class Room(NamedTuple):
    """What a dispatch needs of its plan. It is the same on all ranks."""

    # The most tokens of a rank, and the most rows that a rank gets.
    tokens: int
    rows: int
    # Whether it follows from the arguments alone. Such calls are captured, so they have plans of their own,
    # which the others do not outgrow.
    is_fixed: bool


class Format(NamedTuple):
    """How a plan sees a token. There are no scales in BF16."""

    hidden: int
    scale_format: ScaleFormat | None


@dataclass(eq=False)
class Route:
    """Where a dispatch sent its tokens, and what this rank received."""

    layout: Layout
    room: Room
    # The format of the latest dispatch along it.
    format: Format
    tokens: int
    routing: torch.Tensor
    # For each row, its source rank and its token there, or -1.
    origins: torch.Tensor
    # The row after the last of each source rank, or if expanded of each local expert.
    ends: torch.Tensor
    expert_counts: torch.Tensor
    # The same, if the host has waited for it.
    expert_count_list: list[int]

    def tensors(self) -> list[torch.Tensor | None]:
        return [self.routing, self.origins, self.ends, self.expert_counts]


@dataclass
class Delivery:
    """The results of a dispatch."""

    rows: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor | None
    weights: torch.Tensor | None
    route: Route

    def received(self) -> Received:
        return self.rows if self.scales is None else (self.rows, self.scales)

    def tensors(self) -> list[torch.Tensor | None]:
        return [self.rows, self.scales, self.ids, self.weights, *self.route.tensors()]


@dataclass
class Plan:
    """A plan, with its latest dispatch until that is combined."""

    moe: Moe
    room: Room
    latest: tuple[Route, Dispatched] | None = None


def split_scales(x: Received) -> tuple[torch.Tensor, torch.Tensor | None]:
    return x if isinstance(x, tuple) else (x, None)


def list_biases(bias: Bias) -> list[torch.Tensor]:
    return [each for each in (bias if isinstance(bias, tuple) else (bias,)) if each is not None]


def as_plan_input(
    x: torch.Tensor, scales: torch.Tensor | None
) -> tuple[Format, torch.Tensor, torch.Tensor | None]:
    """DeepEP moves tokens and scales as bytes. This gives them the types and widths that a plan takes."""
    if x.dim() != 2:
        raise ValueError(f"`x` has {x.dim()} dimensions, but must be [tokens, hidden]")
    if scales is None:
        x = x.view(torch.bfloat16)
        return Format(x.shape[1], None), x, None

    x = x.view(torch.float8_e4m3fn)
    hidden = x.shape[1]
    most_words = -(-hidden // 128)
    if scales.dim() != 2 or scales.element_size() != 4 or scales.shape[1] > most_words:
        raise ValueError(f"the scales must be [tokens, words], with at most {most_words} words of 4 bytes")
    if scales.shape[1] == -(-hidden // 512):
        return Format(hidden, "ue8m0"), x, scales.view(torch.int32)
    if scales.shape[1] != most_words:
        scales = torch.nn.functional.pad(scales, (0, most_words - scales.shape[1]))
    return Format(hidden, "f32"), x, scales.view(torch.float32)


class Packed:
    """A buffer's plans for packed rows. Each is made at its first use, and again if it is outgrown."""

    def __init__(self, comm: Communicator, *, fixed_tokens: int = 0, sums_in_nodes: bool = True) -> None:
        """Plans with a fixed `Room` have at least `fixed_tokens`.

        A combine across nodes first adds up each node's rows there, if it `sums_in_nodes`.
        """
        self.comm = comm
        self.fixed_tokens = fixed_tokens
        self.sums_in_nodes = sums_in_nodes
        self.has_collectives = False
        self.plans: dict[tuple[Layout, Format, bool], Plan] = {}

    def allgather(self, values: list[int]) -> list[list[int]]:
        """Every rank's `values`. It waits for the ranks' hosts, but not for their streams."""
        return [array("q", each).tolist() for each in self.comm.host_allgather(array("q", values).tobytes())]

    def fixed_room(self, layout: Layout, tokens: int) -> Room:
        """The room for the worst case, if each rank has at most that many `tokens`."""
        ranks = self.comm.world_size
        rows_of_token = min(layout.topk, layout.experts // ranks) if layout.is_expanded else 1
        return Room(tokens, ranks * tokens * rows_of_token, is_fixed=True)

    def agree_on_room(self, layout: Layout, ids: torch.Tensor) -> Room:
        """The room that the ranks' `ids` need. Expanded rows are counted, since their worst case is vast."""
        ranks = self.comm.world_size
        if not layout.is_expanded:
            tokens = max(each[0] for each in self.allgather([len(ids)]))
            return Room(tokens, ranks * tokens, is_fixed=False)
        sent = count_choices(ids, layout.experts).view(ranks, -1).sum(1).tolist()
        tokens_by_rank, *rows_by_target = zip(*self.allgather([len(ids), *sent]), strict=True)
        return Room(max(tokens_by_rank), max(map(sum, rows_by_target)), is_fixed=False)

    def dispatch(
        self,
        x: Received,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        layout: Layout,
        room: Room,
        *,
        sms: int,
        rows: int | None,
        scales_by_column: bool = False,
        zero_padding: bool = False,
    ) -> Delivery:
        """Queues a dispatch whose results have that many `rows`. With None, it waits for the real number."""
        format, tokens, scales = as_plan_input(*split_scales(x))
        plan = self._plan(layout, format, room, sms)
        moe = plan.moe
        dispatched = moe.dispatch(tokens, ids, weights=weights, scales=scales)
        routing = ids.new_empty(moe.routing_len(len(ids)), dtype=torch.int32)
        moe.save_routing(dispatched, routing)

        expert_counts = []
        if rows is None:
            # This waits for only the current stream, so another batch's computation goes on being queued.
            both = torch.cat([moe.expert_counts, moe.counts]).tolist()
            self.comm.check()
            expert_counts, counts = both[: len(moe.local_experts)], both[len(moe.local_experts) :]
            rows = sum(round_up(count, layout.alignment) for count in counts)
        route = Route(
            layout,
            room,
            format,
            len(ids),
            routing,
            origins=routing.new_empty((rows, 2)),
            ends=torch.empty_like(moe.counts),
            expert_counts=torch.empty_like(moe.expert_counts),
            expert_count_list=expert_counts,
        )
        plan.latest = (route, dispatched)
        return self._copy_rows(moe, route, x, weights is not None, scales_by_column, zero_padding)

    def dispatch_along(
        self,
        x: Received,
        route: Route,
        weights: torch.Tensor | None = None,
        *,
        sms: int,
        scales_by_column: bool = False,
        zero_padding: bool = False,
    ) -> Delivery:
        """Queues a dispatch of other tokens to the rows of an earlier one."""
        format, tokens, scales = as_plan_input(*split_scales(x))
        if len(tokens) != route.tokens:
            raise ValueError(f"`x` has {len(tokens)} tokens, but the handle is for {route.tokens}")
        plan = self._plan(route.layout, format, route.room, sms)
        plan.latest = (
            route,
            plan.moe.dispatch(tokens, routing=route.routing, weights=weights, scales=scales),
        )
        route.format = format
        return self._copy_rows(plan.moe, route, x, weights is not None, scales_by_column, zero_padding)

    def combine(
        self,
        x: torch.Tensor,
        route: Route,
        weights: torch.Tensor | None,
        ids: torch.Tensor | None,
        biases: list[torch.Tensor],
        sms: int,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Queues the unweighted sum of each token's rows, and of their `weights`. Expanded rows need the `ids`."""
        weight_form = (torch.float32, 1 if route.layout.is_expanded else 2, len(route.origins))
        if weights is not None and (weights.dtype, weights.dim(), len(weights)) != weight_form:
            raise ValueError("`topk_weights` must be float32, and have the shape of those that were received")
        if x.dim() != 2 or len(x) != len(route.origins):
            raise ValueError(f"`x` has the shape {list(x.shape)}, but needs {len(route.origins)} rows")
        if x.dtype != torch.bfloat16:
            raise TypeError(f"`x` has the type {x.dtype}, but a combine takes torch.bfloat16")
        hidden = x.shape[1]
        for bias in biases:
            if bias.shape != (route.tokens, hidden):
                raise ValueError(f"a bias has the shape {list(bias.shape)}, not {[route.tokens, hidden]}")
        format = route.format if route.format.hidden == hidden else Format(hidden, None)
        plan = self._plan(route.layout, format, route.room, sms)
        moe = plan.moe
        if plan.latest is not None and plan.latest[0] is route:
            dispatched = plan.latest[1]
        else:
            dispatched = moe.resume(route.routing, route.tokens)
        plan.latest = None

        if len(x) == 0:
            x = moe.outputs
        elif hidden != moe.pitch:
            x = torch.nn.functional.pad(x, (0, moe.pitch - hidden))
        sums = moe.combine(x, None, dispatched)
        for bias in biases:
            sums.add_(bias)
        return sums, None if weights is None else self._return_weights(weights, route, ids)

    def _return_weights(self, weights: torch.Tensor, route: Route, ids: torch.Tensor | None) -> torch.Tensor:
        """Takes the rows' `weights` back to their tokens, and adds them up."""
        ranks = self.comm.world_size
        layout = route.layout
        rows = len(route.origins)
        local_experts = layout.experts // ranks
        width = local_experts if layout.is_expanded else weights.shape[1]

        # A table has a line for each token of each rank, and a last one for the unused rows.
        tokens = max(route.room.tokens, 1)
        table = weights.new_zeros((ranks * tokens + 1, width))
        lines = token_numbers(route, tokens, ranks)
        if layout.is_expanded:
            row_numbers = torch.arange(rows, dtype=torch.int32, device=weights.device)
            experts = torch.searchsorted(route.ends, row_numbers, right=True).clamp_(max=width - 1)
            table[lines, experts] = weights
        else:
            table[lines] = weights
        returned = weights.new_empty((ranks, tokens, width))
        if not self.has_collectives:
            self.comm.prepare_collectives(sms=WEIGHT_SMS, scratch_bytes=WEIGHT_SCRATCH_BYTES)
            self.has_collectives = True
        self.comm.all_to_all(returned, table[:-1])

        returned = returned[:, : route.tokens]
        if not layout.is_expanded:
            return returned.sum(0)
        assert ids is not None
        by_expert = returned.transpose(0, 1).reshape(route.tokens, layout.experts)
        return by_expert.gather(1, ids.long().clamp(min=0)).masked_fill_(ids < 0, 0)

    def _plan(self, layout: Layout, format: Format, room: Room, sms: int) -> Plan:
        key = (layout, format, room.is_fixed)
        plan = self.plans.get(key)
        if plan is None or plan.room.tokens < room.tokens or plan.room.rows < room.rows:
            room = self._room_to_grow(layout, room, None if plan is None else plan.room)
            # Its memory is free for the new one, unless a graph has captured it.
            self.plans.pop(key, None)
            del plan
            plan = self.plans[key] = Plan(self._make_moe(layout, format, room), room)
        plan.moe.set_sms(sms)
        return plan

    def _room_to_grow(self, layout: Layout, needed: Room, outgrown: Room | None) -> Room:
        """The room of a new plan, with enough to spare that few more will be needed."""
        if needed.is_fixed and needed.tokens <= self.fixed_tokens:
            return self.fixed_room(layout, self.fixed_tokens)
        if needed.is_fixed:
            return needed
        tokens = round_up(max(needed.tokens, 1), 128)
        rows = round_up(needed.rows + needed.rows // 4 + 1, 128)
        if outgrown is not None:
            tokens = outgrown.tokens if tokens <= outgrown.tokens else max(tokens, outgrown.tokens * 3 // 2)
            rows = max(rows, outgrown.rows)
        return Room(tokens, rows if layout.is_expanded else self.comm.world_size * tokens, is_fixed=False)

    def _make_moe(self, layout: Layout, format: Format, room: Room) -> Moe:
        ranks = self.comm.world_size
        if layout.experts % ranks != 0:
            raise ValueError(f"{ranks} ranks cannot share {layout.experts} experts evenly")
        # Prefill adds up each node's rows before they cross the network, and decode does not.
        needs_decode = not self.sums_in_nodes and any(path != "direct" for path in self.comm.paths)
        if needs_decode and layout.is_expanded:
            raise NotImplementedError("across nodes, `do_expand` needs `allow_multiple_reduction=True`")
        return Moe(
            self.comm,
            mode="decode" if needs_decode else "prefill",
            tokens=room.tokens,
            capacity=room.rows,
            hidden=format.hidden,
            topk=layout.topk,
            experts=layout.experts,
            layout="expert" if layout.is_expanded else "rank",
            alignment=layout.alignment,
            send_weights=True,
            dtype="bfloat16" if format.scale_format is None else "float8_e4m3fn",
            scale_format=format.scale_format or "f32",
        )

    def _copy_rows(
        self,
        moe: Moe,
        route: Route,
        x: Received,
        has_weights: bool,
        scales_by_column: bool,
        zero_padding: bool,
    ) -> Delivery:
        """Queues the copy of the plan's rows to new tensors, which have the types and widths of `x`."""
        given_tokens, given_scales = split_scales(x)
        layout = route.layout
        rows = len(route.origins)
        tokens = moe.received.new_empty((rows, moe.hidden))
        scales = None
        if given_scales is not None:
            words = moe.scales.shape[1]
            strides = (1, round_up(rows, 4)) if scales_by_column else (words, 1)
            scales = moe.scales.new_empty_strided((rows, words), strides)
        labels = (rows,) if layout.is_expanded else (rows, layout.topk)
        ids = None if layout.is_expanded else tokens.new_empty(labels, dtype=torch.int64)
        weights = tokens.new_empty(labels, dtype=torch.float32) if has_weights else None
        moe.copy_rows(
            tokens,
            scales=scales,
            ids=ids,
            weights=weights,
            origins=route.origins,
            ends=route.ends,
            expert_counts=route.expert_counts,
            zero_unused=zero_padding,
        )
        if scales is not None and given_scales is not None:
            scales = scales.view(given_scales.dtype)
            if scales.shape[1] != given_scales.shape[1]:
                scales = scales[:, : given_scales.shape[1]]
                scales = scales if scales_by_column else scales.contiguous()
        return Delivery(tokens.view(given_tokens.dtype), scales, ids, weights, route)


def token_numbers(route: Route, tokens: int, ranks: int) -> torch.Tensor:
    """For each row, its token's number if each rank had that many `tokens`, or one past the last if unused."""
    source, token = route.origins.long().unbind(1)
    return torch.where(token >= 0, source * tokens + token, ranks * tokens)


def count_choices(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """How many of the `ids` name each expert. Unlike `torch.bincount`, it does not wait for the GPU."""
    bins = ids.flatten().long().clamp(-1, experts) + 1
    counts = bins.new_zeros(experts + 2, dtype=torch.int32)
    return counts.scatter_add_(0, bins, counts.new_ones(1).expand(len(bins)))[1:-1]
