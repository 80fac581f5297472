"""Expert parallelism for PyTorch: MoE dispatch and combine as operators, with autograd."""

import datetime
import itertools
import weakref
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gin_rt._arguments import invalid
from gin_rt._link import Link
from gin_rt._native import Communicator, Dispatched, Moe
from gin_rt._operators import define, with_gradients

__all__ = ["ExpertParallel", "Routing"]

# The weights' gradients are only a number for each token and expert, so their all-to-all can be small.
_GRADIENT_SMS = 4
_GRADIENT_SCRATCH_BYTES = 4 << 20


class Routing(NamedTuple):
    """Where a dispatch has put its rows, and what its combine needs to bring them back."""

    offsets: Tensor
    """The first row of each of this rank's experts, as `int32`."""
    counts: Tensor
    """The number of rows of each."""
    ids: Tensor
    """The ids that were dispatched."""
    saved: Tensor | None
    """The plan's own record of the dispatch."""


class ExpertParallel:
    """The all-to-all of a group's MoE layers. Any number of layers and micro-batches can share one.

    Making it is collective. `tokens` is the most that one rank dispatches at once. `capacity`, `alignment`, `sms`
    and `mode` are as for `gin_rt.Moe`. With `backward=False` it is for inference: it copies and saves nothing,
    so a dispatch's results last only until its combine, which must be the next call.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        tokens: int,
        hidden: int,
        topk: int,
        experts: int,
        device: torch.device | str | None = None,
        backward: bool = True,
        mode: Literal["prefill", "decode"] = "prefill",
        capacity: int | None = None,
        alignment: int = 1,
        sms: int | None = None,
        timeout: datetime.timedelta = datetime.timedelta(minutes=30),
    ) -> None:
        group = group or dist.group.WORLD
        comm = Communicator(group, device=device, timeout=timeout)
        self._link = Link(comm, dist.get_process_group_ranks(group) if group else range(comm.world_size))
        self._plan = Moe(
            comm,
            tokens=tokens,
            hidden=hidden,
            topk=topk,
            experts=experts,
            mode=mode,
            capacity=capacity,
            alignment=alignment,
            sms=sms,
            ordered=True if backward else None,
            send_weights=backward,
        )
        self.backward = backward
        self.hidden = hidden
        self.rows = self._plan.rows
        """The rows that a dispatch returns."""
        self.local_experts = self._plan.local_experts
        """This rank's experts."""
        self._outputs: Tensor = self._plan.outputs[:, :hidden]
        self.device = self._outputs.device
        self._shape = self._outputs.shape
        self._received: Tensor = self._plan.received[:, :hidden]
        self._local_count = len(self.local_experts)
        self._saved_header = self._plan.routing_len(0)
        self._is_cuda = self._outputs.is_cuda
        self._was_captured = False
        # The latest dispatch until it is combined, and the object that stands for it.
        self._latest: tuple[Dispatched | None, Any] = None, None
        if backward:
            self._prepare_gradients(comm)
        self._number = next(_numbers)
        _instances[self._number] = self

    @property
    def outputs(self) -> Tensor:
        """With `backward=False`, room for the experts' outputs, which a combine reads where it lies."""
        if self.backward:
            raise invalid(
                "`outputs` needs `backward=False`: later calls overwrite it before the backward pass"
            )
        return self._outputs

    def dispatch(self, x: Tensor, ids: Tensor) -> tuple[Tensor, Routing]:
        """Sends each token of `x`, `[tokens, hidden]` in BF16, to the experts in its row of `ids`.

        It returns the `[rows, hidden]` that this rank's experts have got. Unused rows are zero, unless
        `backward` is false.
        """
        if not self.backward:
            if x.requires_grad and torch.is_grad_enabled():
                raise invalid("`x` needs a gradient, but the `ExpertParallel` has `backward=False`")
            if not torch.compiler.is_compiling():
                routing = Routing(self._plan.offsets, self._plan.counts, ids, None)
                self._latest = self._link.call(self._dispatch, x, ids), routing
                return self._received, routing
        # Sizes are arguments, so that the compiler's cache of graphs depends on them.
        saved_len = self._saved_header + ids.numel()
        rows, ends, counts, saved = _call_dispatch(
            x, ids, self._number, self.rows, self._local_count, saved_len
        )
        return rows, Routing(ends - counts, counts, ids, saved)

    def combine(
        self, outputs: Tensor, weights: Tensor, routing: Routing, out: Tensor | None = None
    ) -> Tensor:
        """Returns each token's sum of its experts' `outputs`, which are laid out as the rows were, times its
        `weights`, which are `[tokens, topk]`. With `out`, they are stored there."""
        if weights.dtype is not torch.float32:
            weights = weights.float()
        if not self.backward and torch.is_grad_enabled() and (outputs.requires_grad or weights.requires_grad):
            raise invalid("the combine needs a gradient, but the `ExpertParallel` has `backward=False`")
        if routing.saved is None:
            return self._link.call(self._combine, outputs, weights, routing, 0, out)
        sums: Tensor = _call_combine(outputs, weights, routing.ids, routing.saved, self._number)
        return sums if out is None else out.copy_(sums)

    def close(self) -> None:
        """Waits for the queued calls, and frees the plan. It is not collective."""
        self._link.close()

    def __deepcopy__(self, memo: object) -> "ExpertParallel":
        """Copies of a model share it, as its layers do."""
        return self

    # The operators' bodies. Each takes the communicator first, so that `Link.call` can make it.

    def _dispatch(self, _: Communicator, x: Tensor, ids: Tensor) -> Dispatched:
        return self._plan.dispatch(x.contiguous(), ids.contiguous())

    def _dispatch_and_copy(
        self, comm: Communicator, x: Tensor, ids: Tensor, number: int, *sizes: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        dispatched = self._dispatch(comm, x, ids)
        rows, ends, counts, saved = results = _dispatch_results(x, ids, number, *sizes)
        if self.backward:
            self._note_capture()
            self._plan.save_routing(dispatched, saved)
        self._plan.copy_rows(rows, ends=ends, expert_counts=counts, zero_unused=self.backward)
        self._latest = dispatched, saved
        return results

    def _dispatch_again(
        self, _: Communicator, x: Tensor, weights: Tensor, saved: Tensor, number: int, *sizes: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        self._note_capture()
        dispatched = self._plan.dispatch(x.contiguous(), routing=saved, weights=weights.contiguous())
        results = _dispatch_again_results(x, weights, saved, number, *sizes)
        rows, row_weights, origins, ends = results
        self._plan.copy_rows(rows, weights=row_weights, origins=origins, ends=ends, zero_unused=True)
        self._latest = dispatched, saved
        return results

    def _combine(
        self,
        _: Communicator,
        outputs: Tensor,
        weights: Tensor | None,
        key: Any,
        tokens: int,
        out: Tensor | None = None,
    ) -> Tensor:
        """`key` is the `saved` of a routing, or the routing itself if it has none."""
        plan = self._plan
        if outputs is self._outputs:
            outputs = plan.outputs
        elif outputs.shape != self._shape:
            raise invalid(f"`outputs` must be {list(self._shape)}, not {list(outputs.shape)}")
        elif plan.pitch != self.hidden:
            outputs = torch.nn.functional.pad(outputs, (0, plan.pitch - self.hidden))

        dispatched, latest_key = self._latest
        if self.backward:
            self._note_capture()
            # Autograd may give a saved tensor back as another object.
            if dispatched is None or self._was_captured or latest_key.data_ptr() != key.data_ptr():
                dispatched = plan.resume(key, tokens)
                self._latest = dispatched, key
        elif dispatched is None or latest_key is not key:
            raise invalid("with `backward=False`, a combine must directly follow its dispatch")
        if weights is not None:
            weights = weights.contiguous()
        out = plan.combine(outputs.contiguous(), weights, dispatched, out)
        self._latest = None, None
        return out

    def _note_capture(self) -> None:
        """The host does not see a graph's replays. So after a capture, it never knows which dispatch is the latest."""
        self._was_captured |= self._is_cuda and torch.cuda.is_current_stream_capturing()

    def _prepare_gradients(self, comm: Communicator) -> None:
        """Lays out the table in which the weights' gradients travel: `[rank, token, that rank's expert]`."""
        comm.prepare_collectives(
            sms=None if comm.sms is None else min(comm.sms, _GRADIENT_SMS),
            scratch_bytes=_GRADIENT_SCRATCH_BYTES,
        )
        counts = [int(count) for count in comm.host_allgather(b"%d" % self._local_count)]
        self._table_width = max(counts)
        self._table_len = comm.world_size * self._plan.tokens * self._table_width
        page = self._plan.tokens * self._table_width
        places = [rank * page + local for rank, count in enumerate(counts) for local in range(count)]
        # By expert, the place for token 0.
        self._table_places = torch.tensor(places, device=comm.device)

    def _return_values(
        self, comm: Communicator, values: Tensor, origins: Tensor, ends: Tensor, ids: Tensor, _: int
    ) -> Tensor:
        device = values.device
        width = self._table_width
        rank, token = origins.long().unbind(1)
        expert = torch.bucketize(torch.arange(self.rows, dtype=torch.int32, device=device), ends, right=True)
        # Unused rows go to one more place, behind the table.
        places = torch.where(rank < 0, self._table_len, (rank * self._plan.tokens + token) * width + expert)
        sent = values.new_zeros(self._table_len + 1).scatter_(0, places, values)[:-1]
        received = comm.all_to_all(torch.empty_like(sent), sent)
        tokens = torch.arange(len(ids), device=device)[:, None]
        wanted = self._table_places[ids.clamp(0, self._plan.experts - 1)] + tokens * width
        return torch.where(ids < 0, 0, received[wanted])


# An operator's arguments cannot hold the object, so they hold its number.
_numbers = itertools.count()
_instances: "weakref.WeakValueDictionary[int, ExpertParallel]" = weakref.WeakValueDictionary()


def _instance(number: int) -> ExpertParallel:
    instance = _instances.get(number)
    if instance is None:
        raise invalid("the `ExpertParallel` of this operator has been deleted")
    return instance


def _dispatch_results(
    x: Tensor, ids: Tensor, number: int, rows: int, experts: int, saved_len: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows, the end and the count of each expert's, and the saved routing."""
    ends = x.new_empty(experts, dtype=torch.int32)
    return x.new_empty(rows, x.size(1)), ends, ends.new_empty(experts), ends.new_empty(saved_len)


def _dispatch_again_results(
    x: Tensor, weights: Tensor, saved: Tensor, number: int, rows: int, experts: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows, their weights and origins, and the end of each expert's."""
    return (
        x.new_empty(rows, x.size(1)),
        weights.new_empty(rows),
        saved.new_empty(rows, 2),
        saved.new_empty(experts),
    )


def _dispatch(x: Tensor, ids: Tensor, number: int, *sizes: int) -> tuple[Tensor, ...]:
    self = _instance(number)
    return self._link.call(self._dispatch_and_copy, x, ids, number, *sizes)


def _dispatch_again(
    x: Tensor, weights: Tensor, saved: Tensor, number: int, *sizes: int
) -> tuple[Tensor, ...]:
    self = _instance(number)
    return self._link.call(self._dispatch_again, x, weights, saved, number, *sizes)


def _combine(outputs: Tensor, weights: Tensor | None, ids: Tensor, saved: Tensor, number: int) -> Tensor:
    self = _instance(number)
    return self._link.call(self._combine, outputs, weights, saved, ids.size(0))


def _return_values(values: Tensor, origins: Tensor, ends: Tensor, ids: Tensor, number: int) -> Tensor:
    """Brings a number for each row back to the ids that named the row's expert, as `[tokens, topk]`."""
    self = _instance(number)
    return self._link.call(self._return_values, values, origins, ends, ids, number)


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[1], output[3])
    ctx.number = inputs[2]


def _dispatch_backward(ctx: Any, rows_grad: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    ids, saved = ctx.saved_tensors
    return _call_combine(rows_grad, None, ids, saved, ctx.number), None, None, None, None, None


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    outputs, weights, ids, saved, ctx.number = inputs
    ctx.save_for_backward(
        outputs if weights is not None and weights.requires_grad else None, weights, ids, saved
    )
    ctx.sizes = outputs.size(0), _instance(ctx.number)._local_count


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    outputs, weights, ids, saved = ctx.saved_tensors
    if weights is None or torch.is_grad_enabled():
        raise NotImplementedError("dispatch and combine have no second derivative")
    rows, row_weights, origins, ends = torch.ops.gin_rt.dispatch_again(
        grad, weights, saved, ctx.number, *ctx.sizes
    )
    weights_grad = None
    if outputs is not None:
        products = (rows * outputs).sum(1, dtype=torch.float32)
        weights_grad = torch.ops.gin_rt.return_values(products, origins, ends, ids, ctx.number)
    return rows.mul_(row_weights[:, None]), weights_grad, None, None, None


_FOUR_TENSORS = " -> (Tensor, Tensor, Tensor, Tensor)"
define(
    "dispatch(Tensor x, Tensor ids, int number, int rows, int experts, SymInt saved_len)" + _FOUR_TENSORS,
    _dispatch,
    _dispatch_results,
)
define(
    "dispatch_again(Tensor x, Tensor weights, Tensor saved, int number, int rows, int experts)"
    + _FOUR_TENSORS,
    _dispatch_again,
    _dispatch_again_results,
)
define(
    "combine(Tensor outputs, Tensor? weights, Tensor ids, Tensor saved, int number) -> Tensor",
    _combine,
    lambda outputs, weights, ids, saved, number: outputs.new_empty(ids.size(0), outputs.size(1)),
)
define(
    "return_values(Tensor values, Tensor origins, Tensor ends, Tensor ids, int number) -> Tensor",
    _return_values,
    lambda values, origins, ends, ids, number: values.new_empty(ids.shape),
)
_call_dispatch = with_gradients("dispatch", _dispatch, _save_dispatch, _dispatch_backward)
_call_combine = with_gradients("combine", _combine, _save_combine, _combine_backward)
