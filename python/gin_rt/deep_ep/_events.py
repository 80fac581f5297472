"""DeepEP's events, and the side stream on which asynchronous calls run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


class EventHandle:
    """The work that the current stream has been given so far. On the CPU, that has always ended."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

    def current_stream_wait(self) -> None:
        """Holds back the current stream's later work until that work has ended."""
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """What a call returns for its end. `event` is None unless the call was asynchronous.

    A `with` block waits for the event when it ends.
    """

    def __init__(self, event: EventHandle | None = None, extra_tensors: object = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self._releases_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Holds back the current stream's later work until the call has ended."""
        if self.event is None:
            raise RuntimeError("there is no event to wait for, since the call was not asynchronous")
        self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> EventOverlap:  # noqa: PYI034, since Python 3.10 has no `Self`
        return self

    def __exit__(self, *exception: object) -> None:
        if self.event is not None:
            self.current_stream_wait(self._releases_on_exit)
        self._releases_on_exit = False


# What every call that is not asynchronous returns.
NO_EVENT = EventOverlap()


@dataclass
class Call:
    """A call in progress. It lists the `tensors` that it uses or makes, and has an `event` afterwards."""

    tensors: list[torch.Tensor | None]
    event: EventOverlap = field(default_factory=EventOverlap)


class SideStream:
    """A buffer's stream for communication. There is none on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    @contextmanager
    def call(
        self,
        after: EventHandle | None,
        is_async: bool,
        tensors: Iterable[torch.Tensor | None],
        *,
        holds: bool = False,
    ) -> Iterator[Call]:
        """Queues the block's work `after` an event, or else after the current stream's work.

        The current stream waits for it, unless it `is_async`. A plain call stays on the current stream.

        The call's tensors are recorded on both streams, unless its event `holds` them. A graph cannot reuse a
        recorded tensor's memory, so it would need room for every layer's.
        """
        call = Call(list(tensors))
        if holds:
            call.event.extra_tensors = call.tensors
        if self.stream is None or (after is None and not is_async):
            yield call
            call.event.event = EventHandle() if is_async else None
            return

        callers_stream = torch.cuda.current_stream()
        with torch.cuda.stream(self.stream):
            if after is None:
                self.stream.wait_stream(callers_stream)
            else:
                after.current_stream_wait()
            yield call
            end = EventHandle()
        for tensor in call.tensors:
            if tensor is not None and not holds:
                tensor.record_stream(self.stream)
                tensor.record_stream(callers_stream)
        if is_async:
            call.event.event = end
        else:
            end.current_stream_wait()
