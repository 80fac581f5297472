"""The process group of "cpu:gloo,cuda:gin".

torch cannot put a backend that is written in Python beside another one, so this group holds gloo itself.
"""

import datetime
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gin_rt._dynamo import never_compiled
from gin_rt.torch._group import ProcessGroupGin
from gin_rt.torch._work import cuda_tensors_in

_CPU = torch.device("cpu")
# The methods that take tensors or a device. Each has the name of the method of `ProcessGroup` that it stands for.
_CALLS = [
    *["allreduce", "allreduce_coalesced", "reduce", "broadcast", "scatter"],
    *["allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"],
    *["_allgather_base", "allgather_into_tensor_coalesced", "gather", "gather_single", "gather_into_tensor"],
    *["reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"],
    *["_reduce_scatter_base", "reduce_scatter_tensor_coalesced"],
    *["alltoall", "all_to_all_single", "alltoall_base", "send", "recv", "recv_anysource"],
    *["_start_coalescing", "_end_coalescing"],
]


@never_compiled
class ProcessGroupGinAndGloo(ProcessGroupGin):
    """A process group whose calls run on gin-rt for CUDA tensors, and on gloo for CPU tensors."""

    def __init__(self, description: Any, options: object = None) -> None:
        super().__init__(description, options)
        store = dist.PrefixStore(f"{self.links.key_prefix}/gloo", description.store)
        place = description.group_rank, description.group_size
        backend = dist.ProcessGroupGloo(store, *place, description.timeout)
        self._gloo = dist.ProcessGroup(store, *place)
        self._gloo._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        self._gloo._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, backend)

    @property
    def _device_types(self) -> list[torch.device]:
        own = super()._device_types
        return [_CPU, *own] if own else []

    def _get_backend(self, device: torch.device) -> Any:
        return self._gloo._get_backend(device) if device.type == "cpu" else super()._get_backend(device)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        super().set_timeout(timeout)
        self._gloo._get_backend(_CPU)._set_default_timeout(timeout)

    def abort(self) -> None:
        self._gloo.abort()
        super().abort()

    def shutdown(self) -> None:
        self._gloo.shutdown()
        super().shutdown()


def _by_device(name: str) -> Callable[..., Any]:
    """The method `name` of gin-rt's group or of gloo's, whichever its arguments are for."""
    own = getattr(ProcessGroupGin, name)

    @never_compiled
    def method(self: ProcessGroupGinAndGloo, *args: Any, **named: Any) -> Any:
        given = [*args, *named.values()]
        if isinstance(given[0], torch.device):
            is_cuda = given[0].type == "cuda"
        else:
            is_cuda = next(cuda_tensors_in(given), None) is not None
        return own(self, *args, **named) if is_cuda else getattr(self._gloo, name)(*args, **named)

    return method


for _name in _CALLS:
    setattr(ProcessGroupGinAndGloo, _name, _by_device(_name))
