"""DeepEP's `ElasticBuffer`, as far as it dispatches and combines."""

from __future__ import annotations

from functools import cached_property, partial

import torch

from .._native import Communicator
from ._events import EventHandle, EventOverlap
from ._low_latency import Received
from ._packed import Bias, Layout, Packed, Route, list_biases, round_up, split_scales, token_numbers
from ._runtime import DEFAULT_TIMEOUT, Runtime, refuse

# The SMs of a call that is to overlap with computation. That many can fill NVLink.
SMS_BESIDE_COMPUTE = 24


class EPHandle:
    """A dispatch of an `ElasticBuffer`. The tensors that few callers read are worked out when they are."""

    def __init__(
        self, route: Route, ranks: int, topk_idx: torch.Tensor, alignment: int, most_tokens: int, sms: int
    ) -> None:
        self.route = route
        self.do_expand = route.layout.is_expanded
        self.num_experts = route.layout.experts
        self.expert_alignment = alignment
        self.num_max_tokens_per_rank = most_tokens
        self.num_sms = sms
        self.topk_idx = topk_idx
        self.num_recv_tokens_per_expert_list = [
            round_up(count, alignment) for count in route.expert_count_list
        ]
        self.num_unaligned_recv_tokens_per_expert = route.expert_counts
        self._ranks = ranks
        # The end of an asynchronous dispatch. A caller may take the tensors before it has waited for that.
        self._end: EventHandle | None = None

    def _await_dispatch(self) -> None:
        if self._end is not None:
            self._end.current_stream_wait()

    @cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> torch.Tensor:
        """For each rank, how many different tokens have come from it and from those before it."""
        if not self.do_expand:
            return self.route.ends
        self._await_dispatch()
        tokens = max(self.route.room.tokens, 1)
        has_come = self.route.ends.new_zeros(self._ranks * tokens + 1)
        has_come.index_fill_(0, token_numbers(self.route, tokens, self._ranks), 1)
        return has_come[:-1].view(self._ranks, tokens).sum(1).cumsum(0, dtype=torch.int32)

    @cached_property
    def psum_num_recv_tokens_per_expert(self) -> torch.Tensor:
        """The running sum of the experts' aligned counts. Expanded, it is the row after each expert's last."""
        if self.do_expand:
            return self.route.ends
        self._await_dispatch()
        alignment = self.expert_alignment
        return ((self.route.expert_counts + alignment - 1) // alignment * alignment).cumsum(
            0, dtype=torch.int32
        )


class ElasticBuffer:
    """Expert-parallel dispatch and combine among the ranks of a group, in either layout. Making it is collective.

    The sizes, the hybrid mode and the queue pairs configure DeepEP's own transport. gin-rt sizes its memory from
    the shapes of the calls, and its rows always have a fixed order.
    """

    def __init__(
        self,
        group: torch.distributed.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int | None = None,
        num_gpu_timeout_secs: int = DEFAULT_TIMEOUT,
        explicitly_destroy: bool = False,
    ) -> None:
        refuse(num_cpu_bytes=num_cpu_bytes != 0)
        settings = {} if sl_idx is None else {"ib_sl": sl_idx}
        # gin-rt has one timeout, for hosts and kernels.
        timeout = min(num_cpu_timeout_secs or num_gpu_timeout_secs, num_gpu_timeout_secs)
        self._runtime = Runtime(partial(Communicator, group), timeout=timeout, **settings)
        comm = self._runtime.comm
        self._packed = Packed(
            comm, fixed_tokens=num_max_tokens_per_rank, sums_in_nodes=allow_multiple_reduction
        )
        self.group = group
        self.rank_idx = comm.rank
        self.num_ranks = comm.world_size
        # The prefix sums of a handle count all ranks as one scale-up domain.
        self.num_scaleout_ranks, self.num_scaleup_ranks = 1, self.num_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(
                group, num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch
            )
        self.num_bytes = num_bytes
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy
        sms = comm.sms or SMS_BESIDE_COMPUTE
        self._default_sms = min(sms, SMS_BESIDE_COMPUTE) if prefer_overlap_with_compute else sms

    def destroy(self) -> None:
        """Waits for the queued work, raises its first error, and frees the buffer."""
        self._packed.plans.clear()
        self._runtime.comm.close()

    @staticmethod
    def get_buffer_size_hint(
        group: torch.distributed.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """About the memory that dispatches which are not expanded take, as a multiple of 2 MiB."""
        bytes_per_channel = 3 if use_fp8_dispatch else 4
        return round_up(group.size() * num_max_tokens_per_rank * hidden * bytes_per_channel, 2 << 20)

    @staticmethod
    def capture() -> EventHandle:
        """An event for the work that the current stream has so far."""
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream | torch.cpu.Stream:
        """The stream on which asynchronous calls run."""
        return self._runtime.comm_stream()

    def get_logical_domain_size(self) -> tuple[int, int]:
        """The number of scale-out ranks, and of scale-up ranks."""
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int) -> int:
        """The SMs that a call uses if it is given no number."""
        return self._default_sms

    def dispatch(
        self,
        x: Received,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Received, torch.Tensor | None, torch.Tensor | None, EPHandle, EventOverlap]:
        """Gives each rank a row for each token that names its experts, or with `do_expand` for each such expert.

        It returns the rows, their local ids unless they are expanded, their weights, a handle and an event.
        Without `do_cpu_sync` there are as many rows as in the worst case.
        """
        sms = num_sms or self._default_sms
        statistics = cumulative_local_expert_recv_stats
        inputs = [*split_scales(x), topk_idx, topk_weights, statistics]
        with self._runtime.side.call(previous_event, async_with_compute_stream, inputs) as call:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            if handle is not None:
                if topk_idx is not None or do_cpu_sync:
                    raise ValueError("a dispatch with a `handle` takes no `topk_idx` or `do_cpu_sync`")
                check_as_in(
                    handle,
                    num_experts=num_experts,
                    num_max_tokens_per_rank=num_max_tokens_per_rank,
                    expert_alignment=expert_alignment,
                    do_expand=do_expand,
                )
                delivery = self._packed.dispatch_along(
                    x,
                    handle.route,
                    topk_weights,
                    sms=sms,
                    scales_by_column=use_tma_aligned_col_major_sf,
                    zero_padding=do_zero_padding,
                )
            else:
                if topk_idx is None or num_experts is None:
                    raise ValueError("a dispatch needs a `handle`, or `topk_idx` and `num_experts`")
                most_tokens = num_max_tokens_per_rank or self.num_max_tokens_per_rank
                alignment = 1 if expert_alignment is None else expert_alignment
                if len(topk_idx) > most_tokens:
                    raise ValueError(f"{len(topk_idx)} tokens were given, but the most is {most_tokens}")
                if alignment < 1:
                    raise ValueError(f"`expert_alignment` is {alignment}, but must be positive")
                layout = Layout(topk_idx.shape[-1], num_experts, do_expand, alignment if do_expand else 1)
                rows = None
                if do_cpu_sync or do_cpu_sync is None:
                    room = self._packed.agree_on_room(layout, topk_idx)
                else:
                    room = self._packed.fixed_room(layout, most_tokens)
                    padding = (layout.alignment - 1) * (num_experts // self.num_ranks)
                    rows = round_up(room.rows + padding, layout.alignment)
                delivery = self._packed.dispatch(
                    x,
                    topk_idx,
                    topk_weights,
                    layout,
                    room,
                    sms=sms,
                    rows=rows,
                    scales_by_column=use_tma_aligned_col_major_sf,
                    zero_padding=do_zero_padding,
                )
                ids = topk_idx.clone() if do_handle_copy else topk_idx
                handle = EPHandle(delivery.route, self.num_ranks, ids, alignment, most_tokens, sms)
            if statistics is not None:
                statistics.add_(delivery.route.expert_counts)
            call.tensors += [*delivery.tensors(), handle.topk_idx]
        handle._end = call.event.event
        return delivery.received(), delivery.ids, delivery.weights, handle, call.event

    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each token's unweighted sum of its rows and the biases, and the weights of its choices."""
        sms = num_sms or handle.num_sms
        biases = list_biases(bias)
        inputs = [x, topk_weights, handle.topk_idx, *biases, *handle.route.tensors()]
        with self._runtime.side.call(previous_event, async_with_compute_stream, inputs) as call:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            sums, weights = self._packed.combine(x, handle.route, topk_weights, handle.topk_idx, biases, sms)
            call.tensors += [sums, weights]
        return sums, weights, call.event


def check_as_in(handle: EPHandle, **arguments: object) -> None:
    """Fails unless each of the arguments that is given has the value that it has in `handle`."""
    for name, value in arguments.items():
        if value is not None and value != getattr(handle, name):
            raise ValueError(
                f"`{name}` is {value}, but the handle is of a dispatch with {getattr(handle, name)}"
            )
