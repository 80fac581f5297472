"""The process group of the backend "gin".

It is a subclass of `ProcessGroup`, and so stands in for its own backends. Before torch 2.14 a `Backend` cannot be
written in Python, and in 2.14 the `Work` of one never says that it is complete.
"""

import datetime
import itertools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from gin_rt._arguments import invalid
from gin_rt._dynamo import never_compiled
from gin_rt._native import Communicator
from gin_rt.errors import DeadlineError
from gin_rt.torch import _tensors
from gin_rt.torch._links import Links, Options
from gin_rt.torch._messages import Batch
from gin_rt.torch._tensors import Message, Reduction
from gin_rt.torch._work import Call, SideStream, Work, Worker, Works

NAME = "gin"
_SUM = Reduction("sum")
# How far up `_caller` looks, past a subclass's method and torch's wrappers.
_MOST_FRAMES = 6
Tensors = Sequence[Tensor]


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _only(items: Any) -> Any:
    """The item of a list in which torch once had one for each of a process's GPUs."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise invalid(f"the call takes one tensor, or one list of them, not {len(items)}")
    return items[0]


def _reduction(opts: Any) -> Reduction:
    """The operator of some options. A group's methods also take a bare operator, or nothing."""
    return _SUM if opts is None else _tensors.reduction_of(getattr(opts, "reduceOp", opts))


def _root(opts: Any) -> int:
    return 0 if opts is None else int(getattr(opts, "rootRank", opts))


def _caller(name: str) -> FrameType | None:
    """The frame of torch's function `name`, if that has made the present call of the group."""
    # The autograd engine calls from a thread with no Python frames.
    frame = sys._getframe(1).f_back
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == name and frame.f_globals["__name__"].startswith("torch."):
            return frame
        frame = frame.f_back
    return None


@never_compiled
class ProcessGroupGin(dist.ProcessGroup):
    """A process group whose calls run on gin-rt, for CPU and CUDA tensors."""

    supports_coalescing = True
    supports_splitting = False
    supports_shrinking = False
    supports_time_estimate = False
    _supports_time_estimate = False

    def __init__(self, description: Any, options: object = None) -> None:
        super().__init__(description.group_rank, description.group_size)
        if not isinstance(options, Options | None):
            raise TypeError(f"`pg_options` must be a `gin_rt.torch.Options`, not {options!r}")
        if getattr(description, "enable_reconfigure", False):
            raise invalid('a group of the backend "gin" cannot be reconfigured')
        ranks = description.global_ranks_in_group or range(description.group_size)
        self.links = Links(
            description.store, description.group_rank, ranks, description.timeout, options or Options()
        )
        self._name = description.group_id
        self._description = "undefined"
        # By device, once that is known to be this backend's.
        self._runners: dict[torch.device, Worker | SideStream] = {}
        self._batch: Batch | None = None
        self._join_work: Work | None = None
        self._monitored_barriers = itertools.count()
        world = dist.group.WORLD
        if isinstance(world, ProcessGroupGin) and world.links.bound_device is not None:
            self.links.bind(world.links.bound_device)

    # What torch asks of a group and of its backends.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def group_name(self) -> Any:
        return self._name

    def get_group_store(self) -> dist.Store:
        return self.links.store

    @property
    def _device_types(self) -> list[torch.device]:
        # There are none while torch sets the group up, so it attaches no hooks that need a C++ backend.
        config = c10d._world.pg_backend_config.get(self, "").split(",")
        return [torch.device(kind) for kind in ["cpu", "cuda"] if f"{kind}:{NAME}" in config]

    def _get_backend(self, device: torch.device) -> Any:
        # torch tells a new group its `device_id` only by asking for that device's backend. It is kept out of
        # `bound_device_id`, with which `DeviceMesh` would try to split the group.
        if device.type == "cuda" and device.index is not None and self not in c10d._world.pg_map:
            self.links.bind(device)
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.links.set_timeout(timeout)

    def abort(self) -> None:
        self.links.abort()
        self.links.close()

    def shutdown(self) -> None:
        self.links.close()

    # The collectives. Where torch has renamed a method, it is here under both names.

    def _check_serves(self, device: torch.device) -> None:
        if device.type in ("cpu", "cuda") and torch.device(device.type) not in self._device_types:
            raise invalid(
                f'this group takes no {device.type} tensors; give "gin" or "cpu:gloo,cuda:gin" as its backend, '
                "or make a second group"
            )

    def _collective(
        self, opts: Any, like: Tensor, outputs: Tensors, call: Call, *args: object
    ) -> Work | None:
        """Makes or starts `call(comm, *args)` on the device of `like`."""
        runner = self._runners.get(like.device)
        if runner is None:
            self._check_serves(like.device)
            runner = self._runners[like.device] = self.links.of_group(like.device)
        if self._batch is not None:
            return self._batch.add_work(runner.start(outputs, call, *args))
        if getattr(opts, "asyncOp", True):
            return runner.start(outputs, call, *args)
        runner.run(call, *args)
        return None

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Any:
        tensors = _listed(tensors)
        work = self._collective(opts, _only(tensors), tensors, _tensors.all_reduce, tensors, _reduction(opts))
        if work is not None and _caller("notify_join_context"):
            # DDP keeps only the C++ half of this one, whose `wait` would never return without the Python half.
            self._join_work = work
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        return self._collective(opts, tensors[0], tensors, _tensors.all_reduce, tensors, _reduction(opts))

    def reduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Any:
        tensor = _only(tensors)
        reduction = _SUM if isinstance(opts, int) else _reduction(opts)
        return self._collective(opts, tensor, [tensor], _tensors.reduce, tensor, _root(opts), reduction)

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> Any:
        tensor = _only(tensors)
        return self._collective(opts, tensor, [tensor], _tensors.broadcast, tensor, _root(opts))

    def allgather(self, lists: Any, tensors: Tensor | Tensors, opts: Any = None) -> Any:
        outputs = lists if isinstance(tensors, Tensor) else _only(lists)
        tensor = _only(tensors)
        return self._collective(opts, tensor, outputs, _tensors.all_gather_lists, [outputs], [tensor])

    def allgather_coalesced(self, lists: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> Any:
        # There is a list for each rank, with a place for each input.
        by_input = list(zip(*lists, strict=True))
        outputs = [output for of_rank in lists for output in of_rank]
        return self._collective(opts, tensors[0], outputs, _tensors.all_gather_lists, by_input, tensors)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self._collective(opts, tensor, [output], _tensors.all_gather, [output], [tensor])

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Any:
        return self._collective(opts, tensors[0], outputs, _tensors.all_gather, outputs, tensors)

    def reduce_scatter(self, outputs: Tensor | Tensors, lists: Any, opts: Any = None) -> Any:
        inputs = lists if isinstance(outputs, Tensor) else _only(lists)
        output = _only(outputs)
        call = _tensors.reduce_scatter_list
        return self._collective(opts, output, [output], call, output, inputs, _reduction(opts))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Any:
        call = _tensors.reduce_scatter
        return self._collective(opts, tensors[0], outputs, call, outputs, tensors, _reduction(opts))

    def gather(self, lists: Any, tensors: Tensor | Tensors, opts: Any = None) -> Any:
        outputs = lists if isinstance(tensors, Tensor) or not lists else _only(lists)
        tensor = _only(tensors)
        return self._collective(opts, tensor, outputs, _tensors.gather_list, outputs, tensor, _root(opts))

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self._collective(opts, tensor, [output], _tensors.gather, output, tensor, _root(opts))

    def scatter(self, outputs: Tensor | Tensors, lists: Any, opts: Any = None) -> Any:
        inputs = lists if isinstance(outputs, Tensor) or not lists else _only(lists)
        output = _only(outputs)
        return self._collective(opts, output, [output], _tensors.scatter_list, output, inputs, _root(opts))

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> Any:
        splits = list(output_splits), list(input_splits)
        return self._collective(opts, tensor, [output], _tensors.all_to_all, output, tensor, *splits)

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Any:
        return self._collective(opts, tensors[0], outputs, _tensors.all_to_all_lists, outputs, tensors)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Any:
        """A barrier of the hosts. As with NCCL, each first waits for its current stream and its collectives."""
        gpu = self.links.gpu
        events = []
        if gpu is not None:
            for stream in [torch.accelerator.current_stream(gpu.index), gpu.stream]:
                events.append(stream.record_event())

        def barrier(comm: Communicator) -> None:
            for event in events:
                event.synchronize()
            if gpu is not None:
                gpu.link.call(Communicator.check)
            comm.barrier()

        timeout = getattr(opts, "timeout", None)
        if getattr(opts, "asyncOp", True):
            return self.links.cpu.start([], barrier)
        if timeout and timeout.total_seconds() > 0:
            self.links.cpu.start([], barrier).wait(timeout)
        else:
            self.links.cpu.run(barrier)
        return None

    def monitored_barrier(self, timeout: datetime.timedelta, wait_all_ranks: bool = False) -> None:
        """A barrier whose error names the ranks that have not come to it."""
        links = self.links
        number = next(self._monitored_barriers) + 1
        keys = [f"{links.key_prefix}/barriers/{rank}" for rank in range(self.size())]
        links.store.add(keys[links.rank], 1)
        work = self.barrier()
        try:
            work.wait(timeout)
        except DeadlineError as error:
            late = [
                rank for rank, key in zip(links.ranks, keys, strict=True) if links.store.add(key, 0) < number
            ]
            message = f"ranks {late} have not come to the barrier within {timeout.total_seconds()} s"
            raise DeadlineError(message, error.kind, late[0] if late else None) from None

    # Send and receive.

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Any:
        return self._message(Message(True, _only(tensors), peer, tag))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Any:
        return self._message(Message(False, _only(tensors), peer, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Any:
        raise invalid(
            'the backend "gin" cannot receive from any source; give `src`, or use "cpu:gloo,cuda:gin"'
        )

    recvAnysource = recv_anysource

    def _message(self, message: Message) -> Work:
        batch = self._batch
        if batch is None:
            # Before 2.14, `batch_isend_irecv` coalesces only for a plain `ProcessGroup`. On this one it just
            # calls `isend` and `irecv`, which would each wait for the one before.
            caller = _caller("batch_isend_irecv")
            batch = Batch(self.links, len(caller.f_locals["p2p_op_list"]) if caller else 1, bool(caller))
        self._batch = None
        self._check_serves(message.tensor.device)
        batch.add_message(message)
        if not batch.is_started:
            self._batch = batch
        return batch.work

    def start_coalescing(self, device: torch.device) -> None:
        self._batch = Batch(self.links, None, True)

    def end_coalescing(self, device: torch.device) -> Works:
        batch, self._batch = self._batch, None
        if batch is None:
            raise invalid("coalescing has not been started")
        batch.start()
        return batch.work

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing
