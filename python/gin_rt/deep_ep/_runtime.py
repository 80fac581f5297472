"""What DeepEP's two kinds of buffer share: a communicator of their own, and its side stream."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from .._native import Communicator
from ._events import SideStream

# DeepEP's kernels give up after this many seconds. GIN_TIMEOUT overrides it.
DEFAULT_TIMEOUT = 100


class Runtime:
    """A buffer's communicator, on the current GPU, or on the CPU if there is none."""

    def __init__(self, connect: Callable[..., Communicator], **settings: Any) -> None:
        """Collective. `connect` takes the communicator's settings."""
        if torch.cuda.is_available():
            # DeepEP uses torch's current GPU, where a communicator would choose by the local rank.
            torch.cuda.init()
        self.comm = connect(**settings)
        # As in DeepEP, only the calls on the side stream record their tensors' streams.
        self.comm.record_streams(False)
        # An engine may only replay graphs, and would then take a failed step's results for good ones.
        self.comm._on_kernel_error(throw)
        self.device = torch.device(self.comm.device)
        self.side = SideStream(self.device)

    def comm_stream(self) -> torch.cuda.Stream | torch.cpu.Stream:
        return torch.cpu.Stream() if self.side.stream is None else self.side.stream


def is_set(switch: str) -> bool:
    """Reads a variable as gin-rt reads its other switches."""
    value = os.environ.get(switch, "")
    if value.lower() in ("1", "on", "true", "yes"):
        return True
    if value.lower() in ("", "0", "off", "false", "no"):
        return False
    raise ValueError(f"{switch} is {value!r}, but must be 1 or 0")


def throw(error: Exception) -> None:
    raise error


def refuse(**arguments: object) -> None:
    """Fails if any of these arguments, which gin-rt cannot honour, has been given."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"gin-rt's drop-in for DeepEP does not support `{name}`")
