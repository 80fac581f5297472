"""torch's forms of the collectives, as calls of a `Communicator` on contiguous tensors.

Each public function takes the communicator first. It runs on the stream or the thread that the call is on.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from gin_rt._arguments import invalid
from gin_rt._native import Communicator

# The types that the native module knows. The collectives that only copy take any other as integers.
_NUMBERS = frozenset(
    [torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
    + [torch.int8, torch.int16, torch.int32, torch.int64]
    + [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
_COMPLEX = frozenset([torch.complex32, torch.complex64, torch.complex128])
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Reduction(NamedTuple):
    """An operator's name in the native module, and what each term of a sum is multiplied by."""

    op: str
    scale: float | None = None
    # A scale that only the device knows.
    factor: Tensor | None = None


# By the hash of a `ReduceOp`, which is its code. That is the quickest way to read one.
_REDUCTIONS = {
    hash(ReduceOp(op)): Reduction(name)
    for op, name in [
        (ReduceOp.SUM, "sum"),
        (ReduceOp.AVG, "avg"),
        (ReduceOp.PRODUCT, "prod"),
        (ReduceOp.MIN, "min"),
        (ReduceOp.MAX, "max"),
        (ReduceOp.BAND, "and"),
        (ReduceOp.BOR, "or"),
        (ReduceOp.BXOR, "xor"),
    ]
}


def reduction_of(op: Any) -> Reduction:
    """Reads a `ReduceOp`."""
    reduction = _REDUCTIONS.get(op.__hash__())
    if reduction is not None:
        return reduction
    _, factor = op.__getstate__()
    if isinstance(factor, Tensor):
        return Reduction("sum", factor=factor.detach().reshape(()))
    return Reduction("sum", scale=factor)


def _storable(tensor: Tensor) -> Tensor:
    """The same memory, as a plain tensor of a type that the native module knows, unseen by autograd."""
    if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
        tensor = tensor.trigger_wait()
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError('the backend "gin" takes no sparse, nested or quantized tensors')
    tensor = tensor.data
    if tensor.dtype in _NUMBERS or tensor.dtype in _COMPLEX:
        return tensor
    return tensor.view(_INTEGER_OF_SIZE[tensor.dtype.itemsize])


def _dense(tensor: Tensor) -> Tensor:
    """The tensor's elements in row-major order. That is the tensor itself wherever possible."""
    is_plain = type(tensor) is Tensor and tensor.dtype in _NUMBERS and tensor.layout is torch.strided
    if is_plain and tensor.is_contiguous():
        return tensor
    return _storable(tensor).resolve_conj().resolve_neg().contiguous()


def _numbers(tensor: Tensor, reduction: Reduction) -> Tensor:
    """As `_dense`, for an operand of a reduction."""
    data = _dense(tensor)
    if data is not tensor and data.dtype != tensor.dtype:
        raise TypeError(f"a tensor of {tensor.dtype} cannot be reduced by {reduction.op}")
    return data


def _terms(data: Tensor, reduction: Reduction) -> Tensor:
    """What this rank adds to a reduction of `data`."""
    if reduction.factor is None:
        return data
    return (data.data * reduction.factor).to(data.dtype)


def _store(tensor: Tensor, data: Tensor) -> None:
    """Copies `data` into `tensor`, unless it is there already."""
    if data is tensor:
        return
    target = _storable(tensor)
    if target.data_ptr() != data.data_ptr():
        with torch.inference_mode():
            target.copy_(data.view(target.shape))


def _check_list(comm: Communicator, tensors: Sequence[Tensor], like: Tensor) -> None:
    if len(tensors) != comm.world_size:
        raise invalid(f"the list must have a tensor for each of {comm.world_size} ranks, not {len(tensors)}")
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise TypeError(f"all tensors must be {like.dtype}, but one is {tensor.dtype}")
        if tensor.device != like.device:
            raise invalid(f"all tensors must be on {like.device}, but one is on {tensor.device}")


def _are_as_long(tensors: Sequence[Tensor], like: Tensor) -> bool:
    return all(tensor.numel() == like.numel() for tensor in tensors)


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_dense(tensor).data.view(-1) for tensor in tensors])


def _unpack(tensors: Sequence[Tensor], packed: Tensor) -> None:
    for tensor, piece in zip(tensors, packed.split([tensor.numel() for tensor in tensors]), strict=True):
        _store(tensor, piece)


def all_reduce(comm: Communicator, tensors: Sequence[Tensor], reduction: Reduction) -> None:
    for tensor in tensors:
        data = _numbers(tensor, reduction)
        comm.all_reduce(_terms(data, reduction), reduction.op, out=data, scale=reduction.scale)
        _store(tensor, data)


def reduce(comm: Communicator, tensor: Tensor, root: int, reduction: Reduction) -> None:
    data = _numbers(tensor, reduction)
    comm.reduce(_terms(data, reduction), root, reduction.op, out=data, scale=reduction.scale)
    if root == comm.rank:
        _store(tensor, data)


def broadcast(comm: Communicator, tensor: Tensor, root: int) -> None:
    data = comm.broadcast(_dense(tensor), root)
    if root != comm.rank:
        _store(tensor, data)


def all_gather(comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    for output, tensor in zip(outputs, inputs, strict=True):
        _store(output, comm.all_gather(_dense(output), _dense(tensor)))


def all_gather_lists(comm: Communicator, lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    for outputs, tensor in zip(lists, inputs, strict=True):
        _check_list(comm, outputs, tensor)
        data = _dense(tensor)
        if _are_as_long(outputs, tensor):
            _unpack(outputs, comm.all_gather(data.new_empty(comm.world_size * data.numel()), data))
            continue
        if outputs[comm.rank].numel() != tensor.numel():
            raise invalid(
                f"this rank's place in the list must have the {tensor.numel()} elements of its input"
            )
        _store(outputs[comm.rank], data)
        for root, output in enumerate(outputs):
            broadcast(comm, output, root)


def reduce_scatter(
    comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor], reduction: Reduction
) -> None:
    for output, tensor in zip(outputs, inputs, strict=True):
        terms = _terms(_numbers(tensor, reduction), reduction)
        data = _numbers(output, reduction)
        _store(output, comm.reduce_scatter(data, terms, reduction.op, scale=reduction.scale))


def reduce_scatter_list(
    comm: Communicator, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction
) -> None:
    _check_list(comm, inputs, output)
    if _are_as_long(inputs, output):
        reduce_scatter(comm, [output], [_packed(inputs)], reduction)
        return
    if inputs[comm.rank].numel() != output.numel():
        raise invalid(f"this rank's place in the list must have the {output.numel()} elements of its output")
    data = _numbers(output, reduction)
    for root, tensor in enumerate(inputs):
        terms = _terms(_dense(tensor), reduction)
        out = data if root == comm.rank else None
        comm.reduce(terms, root, reduction.op, out=out, scale=reduction.scale)
    _store(output, data)


def gather(comm: Communicator, output: Tensor, tensor: Tensor, root: int) -> None:
    if root == comm.rank:
        _store(output, comm.gather(_dense(output), _dense(tensor), root))
    else:
        comm.gather(None, _dense(tensor), root)


def gather_list(comm: Communicator, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    data = _dense(tensor)
    if root != comm.rank:
        comm.gather(None, data, root)
        return
    _check_list(comm, outputs, tensor)
    if not _are_as_long(outputs, tensor):
        raise invalid(f"every tensor of the list must have the {tensor.numel()} elements of the input")
    _unpack(outputs, comm.gather(data.new_empty(comm.world_size * data.numel()), data, root))


def scatter_list(comm: Communicator, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    packed = None
    if root == comm.rank:
        _check_list(comm, inputs, output)
        if not _are_as_long(inputs, output):
            raise invalid(f"every tensor of the list must have the {output.numel()} elements of the output")
        packed = _packed(inputs)
    _store(output, comm.scatter(_dense(output), packed, root))


def all_to_all(
    comm: Communicator, output: Tensor, tensor: Tensor, output_splits: list[int], input_splits: list[int]
) -> None:
    if not input_splits and (tensor.dim() == 0 or tensor.size(0) % comm.world_size):
        raise invalid(
            f"the first dimension of {list(tensor.shape)} does not divide among {comm.world_size} ranks"
        )
    _store(
        output, comm.all_to_all(_dense(output), _dense(tensor), output_splits or None, input_splits or None)
    )


def all_to_all_lists(comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    _check_list(comm, inputs, inputs[0])
    _check_list(comm, outputs, inputs[0])
    output_splits = [tensor.numel() for tensor in outputs]
    input_splits = [tensor.numel() for tensor in inputs]
    packed = _packed(inputs)
    _unpack(
        outputs, comm.all_to_all(packed.new_empty(sum(output_splits)), packed, output_splits, input_splits)
    )


class Message(NamedTuple):
    """A send or a receive."""

    is_send: bool
    tensor: Tensor
    peer: int
    tag: int


def send_recv(comm: Communicator, messages: Sequence[Message]) -> None:
    sends = [(_dense(tensor), peer, tag) for is_send, tensor, peer, tag in messages if is_send]
    wanted = [message for message in messages if not message.is_send]
    recvs = [(_dense(tensor), peer, tag) for _, tensor, peer, tag in wanted]
    comm.send_recv(sends, recvs)
    for message, (data, _, _) in zip(wanted, recvs, strict=True):
        _store(message.tensor, data)


def copy(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """What a rank's messages to itself come to."""
    for output, tensor in zip(outputs, inputs, strict=True):
        if (output.dtype, output.numel()) != (tensor.dtype, tensor.numel()):
            raise invalid("a message that a rank sends to itself differs in length or type from its receive")
        _store(output, _dense(tensor))
