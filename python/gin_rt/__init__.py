"""GPU-initiated networking for torch tensors and NumPy arrays."""

import atexit
import sys

from gin_rt import _native
from gin_rt._native import (
    Combining,
    Communicator,
    Dispatched,
    Dispatching,
    Halo,
    Moe,
    Pencils,
    __version__,
    empty_cache,
)
from gin_rt.errors import (
    AbortedError,
    DeadlineError,
    Error,
    InvalidInputError,
    MismatchError,
    PeerFailedError,
)

__all__ = [
    "AbortedError",
    "Combining",
    "Communicator",
    "DeadlineError",
    "Dispatched",
    "Dispatching",
    "Error",
    "Halo",
    "InvalidInputError",
    "MismatchError",
    "Moe",
    "PeerFailedError",
    "Pencils",
    "__version__",
    "empty_cache",
]


def _is_ending_in_error() -> bool:
    """Whether an exception has ended the program. Peers must then not wait for this rank, nor it for them."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


@atexit.register
def _close_all() -> None:
    _native.close_all(abort=_is_ending_in_error())
