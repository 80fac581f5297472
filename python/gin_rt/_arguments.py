"""Turns torch's and NumPy's kinds of argument into the plain values that the native module takes."""

import datetime
import operator
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from gin_rt.errors import InvalidInputError


def invalid(message: str) -> InvalidInputError:
    """The error for an argument that is not acceptable."""
    return InvalidInputError(message, "invalid_input")


def setting_text(name: str, value: object) -> str:
    """A setting as its variable would hold it. A timeout may also be seconds or a `timedelta`."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if name in ("timeout", "peer_timeout") and isinstance(value, int | float):
        return f"{value * 1000:.0f}ms"
    return "" if value is None else str(value)


def choose_device(device: object, backend: str | None) -> tuple[bool, int | None]:
    """Whether a communicator is on a GPU, and on which. With no index, gin-rt chooses by the local rank."""
    if device is None:
        torch = sys.modules.get("torch")
        if backend is None:
            backend = "cuda" if torch and torch.cuda.is_available() else "cpu"
        if backend not in ("cpu", "cuda"):
            raise invalid(f"the backend must be cpu or cuda from Python, not {backend}")
        if backend == "cuda" and torch and torch.cuda.is_initialized():
            return True, torch.cuda.current_device()
        return backend == "cuda", None
    text = f"cuda:{device}" if isinstance(device, int) else str(device).strip().lower()
    if re.fullmatch(r"cpu(:\d+)?", text):
        return False, None
    match = re.fullmatch(r"cuda(?::(\d{1,9}))?", text)
    if not match:
        raise invalid(f'`device` must be "cpu", "cuda" or a GPU such as "cuda:0", not {device!r}')
    from torch import cuda

    if not cuda.is_available():
        raise invalid(f"`device` is {text}, but torch sees no GPU")
    return True, int(match[1]) if match[1] else cuda.current_device()


def members_of(group: Any) -> tuple[int, int, Callable[[bytes], list[Any]]]:
    """This rank's number in a torch process group, the group's size, and an allgather on it."""
    import torch.distributed as dist

    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"`group` must be a process group that this rank is in, not {group!r}")

    def allgather(mine: bytes) -> list[Any]:
        gathered = [None] * group.size()
        dist.all_gather_object(gathered, mine, group)
        return gathered

    return group.rank(), group.size(), allgather


def shape_of(size: Sequence[Any]) -> list[int]:
    """A shape that was given as `2, 3` or as `(2, 3)`."""
    if len(size) == 1 and isinstance(size[0], Sequence):
        size = size[0]
    shape = [operator.index(length) for length in size]
    if any(not 0 <= length < 2**63 for length in shape):
        raise invalid(f"a tensor cannot have the shape {shape}")
    return shape


def indices_of(values: Any, name: str) -> list[int]:
    """The numbers of a sequence, an array or a tensor."""
    values = values.tolist() if hasattr(values, "tolist") else values
    indices = [operator.index(value) for value in values]
    if any(not 0 <= index < 2**64 for index in indices):
        raise invalid(f"`{name}` must be from 0 to 2**64 - 1")
    return indices


def example_of(dtype: Any) -> Any:
    """An empty tensor of torch's `dtype`, or an empty array of NumPy's. The default is torch's, if it is in use."""
    torch = sys.modules.get("torch")
    if torch and (dtype is None or isinstance(dtype, torch.dtype)):
        return torch.empty(0, dtype=dtype, device="cpu")
    import numpy

    return numpy.empty(0, dtype=dtype)
