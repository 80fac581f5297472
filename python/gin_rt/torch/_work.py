"""Asynchronous calls: the side stream or the thread that runs them, and the `Work` that stands for each."""

import concurrent.futures
import datetime
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gin_rt._dynamo import never_compiled
from gin_rt._link import Link
from gin_rt._native import Communicator
from gin_rt.errors import DeadlineError, Error

Call = Callable[..., object]
Timeout = datetime.timedelta | None


class Work(dist.Work):
    """What all kinds of asynchronous call have in common."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._outputs = list(outputs)

    def result(self) -> list[Tensor]:
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return self.exception() is None


def _not_done(timeout: datetime.timedelta) -> DeadlineError:
    return DeadlineError(f"the call has not ended after {timeout.total_seconds()} s", "timeout")


@never_compiled
class ThreadWork(Work):
    """A call on CPU tensors, which another thread makes."""

    def __init__(
        self, outputs: Sequence[Tensor], outcome: "concurrent.futures.Future[object]", worker: "Worker"
    ) -> None:
        super().__init__(outputs)
        self._worker = worker
        self._outcome = outcome

    def wait(self, timeout: Timeout = None) -> bool:
        try:
            ended = concurrent.futures.wait(
                [self._outcome], timeout.total_seconds() if timeout else None
            ).done
        except BaseException:
            # Ctrl-C aborts a synchronous call too. Otherwise destroying the group would wait for this one.
            self._worker.abort()
            raise
        if timeout and not ended:
            raise _not_done(timeout)
        self._outcome.result()
        return True

    def is_completed(self) -> bool:
        # A caller that polls may never call `wait`, so it gets any error here.
        return self._outcome.done() and self.wait()

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def get_future(self) -> Future[list[Tensor]]:
        def outputs(_: object) -> list[Tensor]:
            self.wait()
            return self._outputs

        # C++, as in DDP, sees a future as failed only if its callback has raised the error.
        ended: Future[None] = Future()
        self._outcome.add_done_callback(lambda _: ended.set_result(None))
        return ended.then(outputs)


@never_compiled
class StreamWork(Work):
    """A call on CUDA tensors, which is queued on a side stream."""

    def __init__(self, outputs: Sequence[Tensor], args: tuple[object, ...], side: "SideStream") -> None:
        super().__init__(outputs)
        self._side = side
        # The allocator must not reuse these tensors before their own stream has waited for the call.
        self._args = args
        self._ended = torch.Event(side.stream.device)
        self._ended.record(side.stream)

    def wait(self, timeout: Timeout = None) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise _not_done(timeout)
                time.sleep(0.001)
        self._side.link.check()
        self._ended.wait(torch.accelerator.current_stream(self._side.index))
        self._args = ()
        return True

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        has_ended: bool = self._ended.query()
        self._side.link.call(Communicator.check)
        return has_ended

    def exception(self) -> BaseException | None:
        try:
            self.is_completed()
        except Error as error:
            return error
        return None

    def get_future(self) -> Future[list[Tensor]]:
        self._side.link.check()
        future: Future[list[Tensor]] = Future(devices=[self._side.index])
        # The future records an event on the current stream, and whoever reads it waits for that.
        with self._side.stream:
            future.set_result(self._outputs)
        return future

    def __del__(self) -> None:
        for tensor in cuda_tensors_in(self._args):
            tensor.record_stream(self._side.stream)


def cuda_tensors_in(value: object) -> Iterator[Tensor]:
    """The CUDA tensors in any nest of lists and tuples."""
    if isinstance(value, Tensor) and value.is_cuda:
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from cuda_tensors_in(item)


@never_compiled
class Works(Work):
    """Several calls, as one."""

    def __init__(self) -> None:
        super().__init__([])
        self.parts: list[Work] = []

    def wait(self, timeout: Timeout = None) -> bool:
        for part in self.parts:
            part.wait(timeout)
        return True

    def block_current_stream(self) -> None:
        for part in self.parts:
            part.block_current_stream()

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self.parts)

    def exception(self) -> Any:
        return next(filter(None, (part.exception() for part in self.parts)), None)

    def result(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.result()]

    def get_future(self) -> Future[list[Tensor]]:
        if len(self.parts) == 1:
            return self.parts[0].get_future()

        def outputs(_: object) -> list[Tensor]:
            self.wait()
            return self.result()

        return torch.futures.collect_all([part.get_future() for part in self.parts]).then(outputs)


class SideStream:
    """Runs the calls of a link on a GPU. It queues asynchronous ones on a stream of its own."""

    def __init__(self, link: Link) -> None:
        self.link = link
        device = torch.device(link.comm.device)
        self.index = device.index
        # With the higher priority, a collective's blocks start before those of waiting compute kernels.
        self.stream = torch.Stream(device, priority=-1)
        self._inputs_ready = torch.Event(device)
        # A plan runs its calls in order on all streams, so a synchronous call needs nothing more.
        self.run = link.call

    def start(self, outputs: Sequence[Tensor], call: Call, *args: object) -> Work:
        """Queues `call(comm, *args)` behind the current stream's work so far."""
        self._inputs_ready.record(torch.accelerator.current_stream(self.index))
        self._inputs_ready.wait(self.stream)
        with self.stream:
            self.link.call(call, *args)
        return StreamWork(outputs, args, self)

    def close(self) -> None:
        self.link.close()

    def abort(self) -> None:
        self.link.abort()


class Worker:
    """Runs the calls of a link on the CPU, in order. It makes asynchronous ones on a thread of its own.

    A call that a future's callback makes comes directly after the future's own call. That is where it would be
    if the future had been complete already, as it is on a GPU, so all ranks have the same order.
    """

    def __init__(self, connect: Callable[[], Link]) -> None:
        self._connect = connect
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._latest: concurrent.futures.Future[object] | None = None
        # Whether the thread is in a call or in its callbacks.
        self._is_serving = False
        # A daemon, so that a receive that is never matched does not keep a failed program from ending.
        self._thread = threading.Thread(target=self._serve, name="gin-worker", daemon=True)
        self._link: Link | None = None
        self._connect_error: Error | None = None

    @property
    def link(self) -> Link:
        """Its link, which the first use connects."""
        if self._link is None:
            if self._connect_error is not None:
                raise self._connect_error
            try:
                self._link = self._connect()
            except Error as error:
                self._connect_error = error
                raise
        return self._link

    def is_idle(self) -> bool:
        return self._latest is None or self._latest.done()

    def run(self, call: Call, *args: object) -> None:
        """Makes `call(comm, *args)` after the earlier calls."""
        if self.is_idle() and not self._is_serving:
            self.link.call(call, *args)
        else:
            self.start([], call, *args).wait()

    def start(self, outputs: Sequence[Tensor], call: Call, *args: object) -> Work:
        """Has the thread make `call(comm, *args)` after the earlier calls."""
        outcome: concurrent.futures.Future[object] = concurrent.futures.Future()
        if threading.current_thread() is self._thread:
            self._execute(outcome, call, args)
        else:
            self._latest = outcome
            self._tasks.put(functools.partial(self._execute, outcome, call, args))
            if self._thread.ident is None:
                self._thread.start()
        return ThreadWork(outputs, outcome, self)

    def await_calls(self) -> None:
        """Waits for the calls so far, and raises none of their errors."""
        if self._latest is not None and self._thread.is_alive():
            self._latest.exception()

    def close(self) -> None:
        """Lets the calls end, and leaves the link."""
        if self._thread.is_alive():
            self._tasks.put(None)
            self._thread.join()
        if self._link is not None:
            self._link.close()

    def abort(self) -> None:
        if self._link is not None:
            self._link.abort()

    def _execute(
        self, outcome: "concurrent.futures.Future[object]", call: Call, args: tuple[object, ...]
    ) -> None:
        try:
            self.link.call(call, *args)
        except Exception as error:  # noqa: BLE001
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def _serve(self) -> None:
        while task := self._tasks.get():
            self._is_serving = True
            task()
            del task  # It holds the call's tensors.
            self._is_serving = False
