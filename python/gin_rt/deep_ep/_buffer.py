"""DeepEP's `Buffer`, with its normal and its low-latency mode."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from .._native import Communicator
from ._events import NO_EVENT, EventHandle, EventOverlap
from ._low_latency import Handle, Hook, LowLatency, Received, ScaleFormat
from ._packed import Bias, Layout, Packed, Room, Route, count_choices, list_biases, round_up, split_scales
from ._runtime import DEFAULT_TIMEOUT, Runtime, refuse


@dataclass
class Config:
    """The settings of a normal dispatch or combine. Only `num_sms` matters, since gin-rt sends no chunks."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Zero: a buffer sets no memory aside, and takes what its calls need."""
        return 0

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Zero, for the same reason."""
        return 0


class NormalHandle(NamedTuple):
    """A normal dispatch."""

    # `[source, target]`: the rows that `target` got from the ranks up to `source`. A rank knows only its own
    # column, so all columns are that one.
    rank_prefix_matrix: torch.Tensor
    route: Route


class Buffer:
    """Expert-parallel dispatch and combine among the ranks of a group. Making it is collective.

    The sizes, the number of queue pairs and the fabric configure DeepEP's own transport. gin-rt sizes its memory
    from the shapes of the calls.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: torch.distributed.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        if low_latency_mode and not allow_nvlink_for_low_latency_mode:
            raise NotImplementedError(
                "`allow_nvlink_for_low_latency_mode` must be True; set GIN_TRANSPORT instead"
            )
        if group is not None:
            runtime = Runtime(partial(Communicator, group), timeout=DEFAULT_TIMEOUT)
        elif comm is not None:
            connect = partial(Communicator.from_allgather, comm.Get_rank(), comm.Get_size(), comm.allgather)
            runtime = Runtime(connect, timeout=DEFAULT_TIMEOUT)
        else:
            raise ValueError("a buffer needs a process `group` or an MPI `comm`")
        self.group = comm if group is None else group
        self.rank = runtime.comm.rank
        self.group_size = runtime.comm.world_size
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self._runtime = runtime
        self._packed = Packed(runtime.comm)
        self._low_latency = LowLatency(runtime.comm, masks_failures=enable_shrink)

    def destroy(self) -> None:
        """Waits for the queued work, raises its first error, and frees the buffer."""
        self._packed.plans.clear()
        self._low_latency.slots.clear()
        self._runtime.comm.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 is supported, which it is on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the SMs of the default configs."""
        if new_num_sms < 1:
            raise ValueError(f"a call needs at least one SM, not {new_num_sms}")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        """An event for the work that the current stream has so far."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """About the memory that two low-latency batches of BF16 tokens take."""
        rows = num_experts * num_max_dispatch_tokens_per_rank
        bytes_per_row = 2 * 2 * hidden  # A token and its output.
        return 2 * rows * bytes_per_row

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """The default settings of a normal dispatch."""
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        """The default settings of a normal combine."""
        return Config(Buffer.num_sms)

    def get_comm_stream(self) -> torch.cuda.Stream | torch.cpu.Stream:
        """The stream on which asynchronous calls run."""
        return self._runtime.comm_stream()

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """An empty tensor, since there is no raw buffer that a recovery would have to clear."""
        if offset != 0 or (size is not None and size.numel() != 0):
            raise NotImplementedError("gin-rt's buffer has no raw memory to lend")
        return torch.empty(0 if size is None else size, dtype=dtype, device=self._runtime.device)

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, None, torch.Tensor, torch.Tensor, EventOverlap]:
        """The tokens for each rank, None, the tokens for each expert, and which ranks get each token."""
        ranks = self.group_size
        if num_experts < 1 or num_experts % ranks != 0:
            raise ValueError(f"{ranks} ranks cannot share {num_experts} experts evenly")
        if topk_idx.dim() != 2:
            raise ValueError(f"`topk_idx` has {topk_idx.dim()} dimensions, but must be [tokens, topk]")
        with self._runtime.side.call(event_of(previous_event), async_finish, [topk_idx]) as call:
            per_expert = count_choices(topk_idx, num_experts)
            # The first and the last column take the ids that name no expert.
            columns = topk_idx.long().clamp(-1, num_experts) // (num_experts // ranks) + 1
            is_in_rank = columns.new_zeros((len(columns), ranks + 2), dtype=torch.bool)
            is_in_rank = is_in_rank.scatter_(1, columns, True)[:, 1:-1].contiguous()
            per_rank = is_in_rank.sum(0, dtype=torch.int32)
            call.tensors += [per_rank, per_expert, is_in_rank]
        return per_rank, None, per_expert, is_in_rank, call.event

    def dispatch(
        self,
        x: Received,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[
        Received,
        torch.Tensor | None,
        torch.Tensor | None,
        list[int] | None,
        NormalHandle | None,
        EventOverlap,
    ]:
        """Gives each rank one row for each token that names any of its experts, grouped by source.

        It returns the rows, their local ids and weights, the aligned count of each local expert, a handle and an
        event. With a `handle`, the tokens follow that dispatch, and there are only the rows and the event.
        """
        sms = Buffer.num_sms if config is None else config.num_sms
        inputs = [*split_scales(x), topk_idx, topk_weights, is_token_in_rank]
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("a dispatch with a `handle` takes no `topk_idx` or `topk_weights`")
            if num_worst_tokens not in (0, len(handle.route.origins)):
                raise ValueError("a dispatch with a `handle` has the same `num_worst_tokens` as the first")
            with self._runtime.side.call(event_of(previous_event), async_finish, inputs) as call:
                delivery = self._packed.dispatch_along(x, handle.route, sms=sms)
                call.tensors += delivery.tensors()
            return delivery.received(), None, None, None, None, call.event

        if is_token_in_rank is None or num_tokens_per_expert is None:
            raise ValueError("a dispatch needs a `handle`, or the results of `get_dispatch_layout`")
        if expert_alignment < 1 or num_worst_tokens < 0:
            raise ValueError(
                "`expert_alignment` must be positive, and `num_worst_tokens` must not be negative"
            )
        ranks = self.group_size
        with self._runtime.side.call(event_of(previous_event), async_finish, inputs) as call:
            if topk_idx is None:
                refuse(topk_weights=topk_weights)
                # Each rank stands for one expert.
                ids = torch.where(is_token_in_rank, torch.arange(ranks, device=is_token_in_rank.device), -1)
                layout = Layout(ranks, ranks)
            else:
                ids = topk_idx
                layout = Layout(ids.shape[-1], len(num_tokens_per_expert))
            if num_worst_tokens:
                room = Room(num_worst_tokens, num_worst_tokens, is_fixed=True)
            else:
                room = self._packed.agree_on_room(layout, ids)
            delivery = self._packed.dispatch(
                x, ids, topk_weights, layout, room, sms=sms, rows=num_worst_tokens or None
            )
            call.tensors += delivery.tensors()

            counts = delivery.route.expert_count_list
            if topk_idx is None and not num_worst_tokens:
                counts = self._add_up_local_counts(num_tokens_per_expert)
        return (
            delivery.received(),
            None if topk_idx is None else delivery.ids,
            delivery.weights,
            [round_up(count, expert_alignment) for count in counts],
            NormalHandle(delivery.route.ends[:, None].expand(ranks, ranks), delivery.route),
            call.event,
        )

    def combine(
        self,
        x: torch.Tensor,
        handle: NormalHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each token's unweighted sum of its rows and the biases, and the sum of its rows' weights."""
        sms = Buffer.num_sms if config is None else config.num_sms
        biases = list_biases(bias)
        inputs = [x, topk_weights, *biases, *handle.route.tensors()]
        with self._runtime.side.call(event_of(previous_event), async_finish, inputs) as call:
            sums, weights = self._packed.combine(x, handle.route, topk_weights, None, biases, sms)
            call.tensors += [sums, weights]
        return sums, weights, call.event

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Does nothing, since no call leaves anything that must be cleared."""

    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Received, torch.Tensor, Handle, EventOverlap, Hook | None]:
        """Gives each local expert its tokens: `[experts, ranks * most tokens, hidden]`, and with FP8 their scales.

        It returns those, each expert's count, a handle, an event and a hook. They are valid until the combine.
        """
        if dispatch_wait_recv_cost_stats is not None:
            refuse(dispatch_wait_recv_cost_stats=True)
        scale_format: ScaleFormat | None = None
        if use_fp8:
            if use_ue8m0 and not round_scale:
                raise ValueError("`use_ue8m0` needs `round_scale`")
            scale_format = "ue8m0" if use_ue8m0 else "power_of_two" if round_scale else "f32"
        statistics = cumulative_local_expert_recv_stats
        tokens = num_max_dispatch_tokens_per_rank
        dispatch = self._low_latency.dispatch
        event = NO_EVENT
        if async_finish:
            check_no_hook(return_recv_hook)
            with self._runtime.side.call(None, True, [x, topk_idx, statistics], holds=True) as call:
                handle = dispatch(x, topk_idx, tokens, num_experts, scale_format, statistics, False)
            event = call.event
        else:
            handle = dispatch(x, topk_idx, tokens, num_experts, scale_format, statistics, return_recv_hook)
        received, counts = handle.slot.results()
        return received, counts, handle, event, handle.receive_dispatch if return_recv_hook else None

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        """Returns each token's weighted sum of its experts' rows in `x`, an event and a hook."""
        if use_logfmt or combine_wait_recv_cost_stats is not None:
            refuse(use_logfmt=use_logfmt, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats)
        combine = self._low_latency.combine
        if not async_finish:
            sums = combine(x, topk_idx, topk_weights, handle, zero_copy, out, return_recv_hook)
            return sums, NO_EVENT, handle.receive_combine if return_recv_hook else None

        check_no_hook(return_recv_hook)
        # It is made here, so that its memory belongs to the caller's stream.
        sums = x.new_empty((len(topk_idx), x.shape[-1])) if out is None else out
        with self._runtime.side.call(None, True, [x, topk_idx, topk_weights, sums], holds=True) as call:
            combine(x, topk_idx, topk_weights, handle, zero_copy, sums, False)
            call.tensors += [handle.ids, handle.first_tokens, handle.order]
        return sums, call.event, None

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> torch.Tensor:
        """The tensor that a combine with `zero_copy` reads in place."""
        return self._low_latency.outputs(handle)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Leaves a rank out of the later low-latency calls. Every other rank does so before the same step."""
        if not 0 <= rank_to_mask < self.group_size:
            raise ValueError(f"there is no rank {rank_to_mask} among {self.group_size}")
        if mask:
            self._low_latency.mask(rank_to_mask)
        else:
            self._low_latency.unmask([rank_to_mask])

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Queues the storing of a 1 for each rank that is masked, and a 0 for the others."""
        if mask_status.shape != (self.group_size,):
            raise ValueError(
                f"`mask_status` has the shape {list(mask_status.shape)}, not [{self.group_size}]"
            )
        self._low_latency.query_masks(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks all ranks. Those that have failed stay masked, and any others must be masked again."""
        self._low_latency.unmask(range(self.group_size))

    def _add_up_local_counts(self, num_tokens_per_expert: torch.Tensor) -> list[int]:
        """How many tokens all ranks say that they have for each of this rank's experts."""
        local = len(num_tokens_per_expert) // self.group_size
        by_rank = self._packed.allgather(num_tokens_per_expert.tolist())
        return [sum(counts[self.rank * local + expert] for counts in by_rank) for expert in range(local)]


def event_of(event: EventOverlap | None) -> EventHandle | None:
    return None if event is None else event.event


def check_no_hook(return_recv_hook: bool) -> None:
    if return_recv_hook:
        raise ValueError("a call cannot have both `async_finish` and `return_recv_hook`")
