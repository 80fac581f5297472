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


@atexit.register
def _close_all() -> None:
    # Python sets `last_value` when an exception ends the program. Peers must then not wait for this rank.
    _native.close_all(abort=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
