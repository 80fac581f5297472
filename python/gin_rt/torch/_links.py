"""The communicators of one process group, and when each is connected."""

import atexit
import dataclasses
import datetime
import functools
import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from gin_rt import _is_ending_in_error
from gin_rt._arguments import invalid
from gin_rt._link import Link
from gin_rt._native import Communicator
from gin_rt.errors import AbortedError, DeadlineError, Error, PeerFailedError
from gin_rt.torch._work import SideStream, Worker

# A kernel keeps its SMs while it waits for a peer, and ranks may start different groups' kernels in
# different orders. If this many kernels leave an SM free, one more can still finish.
_KERNELS_THAT_LEAVE_ROOM = 4
_MOST_DIRECT_SMS = 32
_MOST_PROXIED_SMS = 8
# Time enough for the failure detector to learn of a death or an abort.
_DETECTION_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class Options:
    """The `pg_options` of the backend "gin"."""

    sms: int | None = None
    """The most SMs that one collective occupies. By default that is just under a quarter of them, up to 32."""


class Links:
    """A group's communicators. Each comes with what runs its calls.

    The group's CPU link is connected at once. Its GPU link is connected by `bind` or by the first call that
    needs it. Sends and receives may involve only two ranks, so they have links of two.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        ranks: Sequence[int],
        timeout: datetime.timedelta,
        options: Options,
    ) -> None:
        self.store = store
        self.rank = rank
        self.ranks = list(ranks)
        self.timeout = timeout
        self._options = options
        self._is_closing = False
        self._lock = threading.Lock()
        self._links: list[Link] = []
        # What `set_timeout` has been given.
        self._wait_timeout: datetime.timedelta | None = None
        self.gpu: SideStream | None = None
        self._gpu_messages: SideStream | None = None
        self._gpu_pairs: dict[int, SideStream] = {}
        # By sender and receiver. With a link for each direction, no message waits for another's peer.
        self._cpu_pairs: dict[tuple[int, int], Worker] = {}
        # The GPU that `device_id` has named.
        self.bound_device: torch.device | None = None

        # A store can outlive a group, and even the processes, so its keys must not be used twice.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        generation = store.add(f"gin/{attempt}/generation/{rank}", 1)
        allgather = self._store_allgather(f"gin/{attempt}/{generation}", rank, len(ranks), lambda: None)
        comm = Communicator.from_allgather(rank, len(ranks), allgather, device="cpu", timeout=timeout)
        comm.prepare_collectives()
        self.key_prefix = "gin/" + comm.host_allgather(secrets.token_bytes(8))[0].hex()
        link = self._add_link(comm, ranks)
        self.cpu = Worker(lambda: link)
        atexit.register(self._finish_at_exit)

    def bind(self, device: torch.device) -> None:
        """Collective: connects on the GPU now, for all later calls."""
        self.of_group(device)
        self.bound_device = device

    def of_group(self, device: torch.device) -> Worker | SideStream:
        """What runs the collectives on `device`. The first call for a GPU is collective."""
        if device.type == "cpu":
            return self.cpu
        if self.gpu is None or device.type != "cuda":
            self._check_can_connect(device)
            allgather = functools.partial(self.cpu.link.call, Communicator.host_allgather)
            comm = Communicator.from_allgather(
                self.rank, len(self.ranks), allgather, device=device, timeout=self.timeout
            )
            link = self._add_link(comm, self.ranks)
            sms = _default_sms(comm) if self._options.sms is None else self._options.sms
            link.call(lambda comm: comm.prepare_collectives(sms=sms))
            link.call(Communicator.prepare_send_recv)
            self._gpu_messages = SideStream(link)
            self.gpu = SideStream(link)
        return self.gpu

    def of_gpu_messages(self, device: torch.device) -> SideStream:
        """What runs sends and receives on the group's GPU link, apart from its collectives."""
        self.of_group(device)
        assert self._gpu_messages is not None
        return self._gpu_messages

    def of_gpu_pair(self, device: torch.device, peer: int) -> SideStream:
        """The GPU link of this rank and `peer`, in the order of their ranks. The first call waits for the peer."""
        if peer not in self._gpu_pairs:
            self._check_can_connect(device)
            low, high = sorted([self.rank, peer])
            self._gpu_pairs[peer] = SideStream(self._connect_pair(low, high, device))
        return self._gpu_pairs[peer]

    def of_cpu_pair(self, sender: int, receiver: int) -> Worker:
        """The CPU link of a sender and a receiver, in that order. Its own thread waits for the peer."""
        with self._lock:
            if (sender, receiver) not in self._cpu_pairs:
                connect = functools.partial(self._connect_pair, sender, receiver, torch.device("cpu"))
                self._cpu_pairs[sender, receiver] = Worker(connect)
            return self._cpu_pairs[sender, receiver]

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        """Sets how long later calls wait for a peer. Connecting keeps the group's first timeout."""
        with self._lock:
            for link in self._links:
                link.comm._set_kernel_timeout(timeout)
            self._wait_timeout = timeout

    def abort(self) -> None:
        """Ends all waits. To the other ranks, this one has then failed."""
        self._is_closing = True
        for runner in self._runners():
            runner.abort()

    def close(self) -> None:
        """Lets the collectives and sends end, and leaves. It raises the first error that no call has raised."""
        atexit.unregister(self._finish_at_exit)
        if any(runner is not None and runner.link.failure for runner in [self.cpu, self.gpu]):
            self.abort()
        for (sender, _), worker in self._cpu_pairs.items():
            if sender == self.rank:
                worker.close()
        self._is_closing = True
        for worker in self._cpu_pairs.values():
            if not worker.is_idle():
                worker.abort()
        errors = []
        for runner in self._runners():
            try:
                runner.close()
            except Error as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _finish_at_exit(self) -> None:
        """Peers need this rank's part in its collectives, even if it has not waited for them."""
        if not _is_ending_in_error():
            self.cpu.await_calls()

    def _add_link(self, comm: Communicator, ranks: Sequence[int]) -> Link:
        link = Link(comm, ranks)
        with self._lock:
            if self._wait_timeout is not None:
                comm._set_kernel_timeout(self._wait_timeout)
            self._links.append(link)
        return link

    def _runners(self) -> list[Worker | SideStream]:
        gpu = [] if self.gpu is None else [self.gpu]
        return [*self._cpu_pairs.values(), *self._gpu_pairs.values(), *gpu, self.cpu]

    def _check_can_connect(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise invalid(f'the backend "gin" takes CPU and CUDA tensors, not one on {device}')
        if torch.cuda.is_current_stream_capturing():
            raise invalid(
                "a group's first call on a GPU cannot be captured; make one before, or give `device_id`"
            )

    def _check_alive(self, members: Sequence[int]) -> None:
        for member in self.cpu.link.comm.failed_ranks():
            if member in members:
                rank = self.ranks[member]
                raise PeerFailedError(f"rank {rank} has failed", "peer_failed", rank)

    def _connect_pair(self, first: int, second: int, device: torch.device) -> Link:
        place = 0 if self.rank == first else 1
        peer = second if self.rank == first else first

        def check_peer() -> None:
            if self._is_closing:
                raise AbortedError("the process group has been destroyed", "aborted")
            self._check_alive([peer])
            if self.cpu.link.comm._is_gone(peer):
                rank = self.ranks[peer]
                raise PeerFailedError(f"rank {rank} has left the group", "peer_failed", rank)

        name = f"{self.key_prefix}/{device.type}/{first}-{second}"
        allgather = self._store_allgather(name, place, 2, check_peer)
        try:
            comm = Communicator.from_allgather(place, 2, allgather, device=device, timeout=self.timeout)
        except dist.DistError:
            # The store may have ended with the rank that held it, which the failure detector can name.
            time.sleep(_DETECTION_SECONDS)
            self._check_alive(range(len(self.ranks)))
            raise
        link = self._add_link(comm, [self.ranks[first], self.ranks[second]])
        link.call(Communicator.prepare_send_recv)
        if self._is_closing:
            link.abort()
        return link

    def _store_allgather(
        self, name: str, place: int, size: int, check: Callable[[], None]
    ) -> Callable[[bytes], list[bytes]]:
        """An allgather through the store. It polls, since a store's `wait` blocks its other threads' calls."""
        rounds = itertools.count()

        def allgather(mine: bytes) -> list[bytes]:
            prefix = f"{name}/{next(rounds)}"
            self.store.set(f"{prefix}/{place}", mine)
            arrived = self.store.add(f"{prefix}/arrived", 1)
            started = time.monotonic()
            while arrived < size:
                check()
                waited = time.monotonic() - started
                if waited > self.timeout.total_seconds():
                    message = f"only {arrived} of {size} ranks came to connect within {waited:.0f} s"
                    raise DeadlineError(message, "timeout")
                time.sleep(min(0.001 + waited / 8, 0.05))
                arrived = self.store.add(f"{prefix}/arrived", 0)
            return list(self.store.multi_get([f"{prefix}/{other}" for other in range(size)]))

        return allgather


def _default_sms(comm: Communicator) -> int:
    peers = [path for rank, path in enumerate(comm.paths) if rank != comm.rank]
    most = _MOST_DIRECT_SMS if all(path == "direct" for path in peers) else _MOST_PROXIED_SMS
    return max(1, min(most, ((comm.sms or 1) - 1) // _KERNELS_THAT_LEAVE_ROOM))
