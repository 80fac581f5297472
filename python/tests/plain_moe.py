"""A mixture of experts in plain PyTorch, with which the tests compare. Any rank can make any rank's batch."""

from typing import NamedTuple

import torch
from ranks import DEVICE


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def batch(seed, rank, tokens, hidden, topk, experts):
    """Each token names different experts, and some ids are -1."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    x = torch.randn(tokens, hidden, generator=generator).bfloat16()
    ids = torch.rand(tokens, experts, generator=generator).topk(topk).indices
    ids[torch.rand(tokens, topk, generator=generator) < 0.15] = -1
    weights = torch.rand(tokens, topk, generator=generator)
    return Batch(x.to(DEVICE), ids.to(DEVICE), weights.to(DEVICE))


def expert(number, x):
    """The output of expert `number`, which may be a tensor with an expert for each row of `x`."""
    number = torch.as_tensor(number, device=x.device)[..., None]
    channels = torch.arange(x.shape[-1], device=x.device)
    return x.float() * (1 + (number * 7 + channels) % 5) + number


def weighted_experts(x, ids, weights, first_expert=0):
    """Each row's weighted sum of the experts that its `ids` name, counting from `first_expert`."""
    outputs = expert(ids + first_expert, x[:, None]) * weights[..., None]
    return torch.where(ids[..., None] >= 0, outputs, 0).sum(1)


def assert_is_sum(sums, given, *, is_fp8=False):
    """Fails unless `sums` is what the layer makes of the batch, but for rounding."""
    expected = weighted_experts(*given)
    assert (sums.shape, sums.dtype) == (expected.shape, torch.bfloat16)
    sizes = weighted_experts(given.x.abs(), given.ids, given.weights)
    assert ((sums - expected).abs() <= sizes * (0.07 if is_fp8 else 0.012) + 1e-3).all()


def quantise(x, *, packed=False):
    """FP8 tokens with a scale for each 128 channels. Packed scales are powers of two, four to an int32."""
    tokens, hidden = x.shape
    groups = -(-hidden // 512) * 4 if packed else -(-hidden // 128)
    padded = torch.nn.functional.pad(x.float(), (0, groups * 128 - hidden)).view(tokens, groups, 128)
    scales = padded.abs().amax(2).clamp(min=1e-4) / 448
    if packed:
        scales = scales.log2().ceil().exp2()
    rows = (padded / scales[..., None]).flatten(1)[:, :hidden].contiguous().to(torch.float8_e4m3fn)
    if packed:
        exponents = (scales.log2() + 127).round().to(torch.uint8)
        scales = exponents.flatten().view(torch.int32).view(tokens, groups // 4)
    return rows, scales


def values_of(received):
    """The values of BF16 rows, or of FP8 rows with their scales."""
    if not isinstance(received, tuple):
        return received.float()
    rows, scales = received
    if scales.dtype == torch.int32:
        shifts = torch.arange(0, 32, 8, device=scales.device)
        scales = ((scales[..., None] >> shifts & 255) - 127.0).exp2().flatten(-2)
    return rows.float() * scales.repeat_interleave(128, -1)[..., : rows.shape[-1]]


def rows_for(batches, experts):
    """The source and the index of each token that names any of `experts`, in the order of an ordered plan."""
    rows = []
    for source, given in enumerate(batches):
        for index, ids in enumerate(given.ids.tolist()):
            if any(number in experts for number in ids):
                rows.append((source, index))
    return rows


def gather(tensors, rows):
    """Those `rows` of the ranks' `tensors`, each of which is a source and an index."""
    starts = [sum(map(len, tensors[:source])) for source in range(len(tensors))]
    return torch.cat(tensors)[[starts[source] + index for source, index in rows]]
