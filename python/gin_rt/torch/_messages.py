"""Sends and receives, and which link each of them takes."""

from gin_rt._arguments import invalid
from gin_rt.torch import _tensors
from gin_rt.torch._links import Links
from gin_rt.torch._tensors import Message
from gin_rt.torch._work import Work, Works


class Batch:
    """Calls that are started together, and have one `Work`.

    On the CPU each sender and receiver have a link and a thread, so all messages progress by themselves, as with
    gloo. On a GPU the rules are NCCL's: a batch is one kernel on the group's link, and a single message takes
    the link of its two ranks, unless the group has a `device_id`.
    """

    def __init__(self, links: Links, length: int | None, is_coalesced: bool) -> None:
        self._links = links
        # With this many messages it starts by itself.
        self._length = length
        self._is_coalesced = is_coalesced
        self._messages: list[Message] = []
        self.work = Works()
        self.is_started = False

    def add_work(self, work: Work) -> Works:
        self.work.parts.append(work)
        return self.work

    def add_message(self, message: Message) -> None:
        if not 0 <= message.peer < len(self._links.ranks):
            raise invalid(f"there is no rank {message.peer} among {len(self._links.ranks)}")
        # The native tag is unsigned.
        self._messages.append(message._replace(tag=message.tag % 2**64))
        if len(self._messages) == self._length:
            self.start()

    def start(self) -> None:
        self.is_started = True
        own = [message for message in self._messages if message.peer == self._links.rank]
        if 2 * sum(message.is_send for message in own) != len(own):
            raise invalid("a rank's sends to itself and its receives from itself must be in the same batch")
        self._start_on_cpu([message for message in self._messages if not message.tensor.is_cuda])
        on_gpu = [message for message in self._messages if message.tensor.is_cuda]
        if on_gpu:
            self._start_on_gpu(on_gpu)

    def _start_on_cpu(self, messages: list[Message]) -> None:
        rank = self._links.rank
        own = [message for message in messages if message.peer == rank]
        sent = [message.tensor for message in own if message.is_send]
        received = [message.tensor for message in own if not message.is_send]
        _tensors.copy(received, sent)
        for is_send, tensor, peer, tag in messages:
            if peer != rank:
                worker = (
                    self._links.of_cpu_pair(rank, peer) if is_send else self._links.of_cpu_pair(peer, rank)
                )
                message = Message(is_send, tensor, 1 if is_send else 0, tag)
                self.add_work(worker.start([tensor], _tensors.send_recv, [message]))

    def _start_on_gpu(self, messages: list[Message]) -> None:
        links = self._links
        first = messages[0]
        if self._is_coalesced or links.bound_device is not None:
            side = links.of_gpu_messages(first.tensor.device)
        else:
            side = links.of_gpu_pair(first.tensor.device, first.peer)
            messages = [first._replace(peer=int(first.peer > links.rank))]
        self.add_work(side.start([message.tensor for message in messages], _tensors.send_recv, messages))
