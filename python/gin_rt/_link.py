"""A communicator as `gin_rt.torch` and `gin_rt.moe` use it, whose first error cannot be missed."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from gin_rt._native import Communicator
from gin_rt.errors import Error, InvalidInputError, PeerFailedError

_T = TypeVar("_T")
_open_links: "weakref.WeakSet[Link]" = weakref.WeakSet()
# It is reentrant, since the main thread can be given a kernel's error at any point.
_lock = threading.RLock()


class Link:
    """A communicator among some of the job's ranks. After one error, all its calls raise that error.

    On a GPU, a call returns before its kernel runs, and nothing but torch may ever wait for that. So a kernel's
    error is raised in the main thread, as Ctrl-C is, before that thread can read the kernel's results.
    """

    def __init__(self, comm: Communicator, ranks: Sequence[int]) -> None:
        self.comm = comm
        # Each member's rank in the job.
        self.ranks = list(ranks)
        self.failure: Error | None = None
        # The ranks whose failure any link has raised in the main thread since this one's latest call.
        self._known_culprits: set[int] = set()
        # The callers follow torch's rules for tensors on other streams.
        comm.record_streams(False)
        comm._on_kernel_error(functools.partial(_on_kernel_error, weakref.ref(self)))
        with _lock:
            _open_links.add(self)

    def check(self) -> None:
        """Raises the link's error, if it has had one."""
        if self.failure is not None:
            raise type(self.failure)(str(self.failure), self.failure.kind, self.failure.culprit)

    def call(self, function: Callable[..., _T], *args: object) -> _T:
        """Returns `function(comm, *args)`."""
        if self.failure is not None:
            self.check()
        self._known_culprits.clear()
        try:
            return function(self.comm, *args)
        except InvalidInputError:
            raise
        except Error as error:
            self._record(error)
            raise

    def close(self) -> None:
        """Waits for the queued work, and raises its error unless the link has raised one."""
        with _lock:
            _open_links.discard(self)
        if self.failure is None:
            self.call(Communicator.close)
            return
        self.comm.abort()
        with contextlib.suppress(Error):
            self.comm.close()

    def abort(self) -> None:
        """Ends the link's waits. The errors of the calls that this interrupts are not raised by themselves."""
        self.comm.abort()
        self.failure = self.failure or self.comm._first_failure()

    def _record(self, error: Error) -> None:
        """Makes `error` name ranks of the job, and keeps it."""
        if error.culprit is not None:
            error.culprit = self.ranks[error.culprit]
        note = ""
        if self.ranks != list(range(len(self.ranks))):
            note = f" (those numbers are places among ranks {self.ranks})"
        first = _first_to_fail() if isinstance(error, PeerFailedError) else None
        if first is not None and first != error.culprit:
            # This link's peer has only ended because of it.
            error.culprit = first
            note += f"; rank {first} was the first of the job to fail"
        elif note and error.culprit is not None:
            note += f"; the culprit is rank {error.culprit}"
        error.args = (f"{error}{note}",)
        self.failure = self.failure or type(error)(str(error), error.kind, error.culprit)
        # Another thread's error may never reach the application.
        if error.culprit is not None and threading.current_thread() is threading.main_thread():
            for link in _all_links():
                link._known_culprits.add(error.culprit)


def _all_links() -> list[Link]:
    with _lock:
        return list(_open_links)


def _on_kernel_error(reference: "weakref.ref[Link]", error: Error) -> None:
    """Raises a kernel's error in the main thread, unless the application has had it."""
    link = reference()
    if link is None or link.failure is not None:
        return
    known_culprits = set(link._known_culprits)
    link._record(error)
    # One death fails many links. A second exception would only interrupt the handling of the first.
    if error.culprit not in known_culprits:
        raise error


def _first_to_fail() -> int | None:
    """The first failed rank that the link with the most ranks knows of."""
    widest = max(_all_links(), key=lambda link: len(link.ranks), default=None)
    failure = widest.comm._first_failure() if widest else None
    if widest is None or failure is None or failure.culprit is None:
        return None
    return widest.ranks[failure.culprit]
