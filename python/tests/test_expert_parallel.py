"""`gin_rt.moe`, against the outputs and gradients of a plain PyTorch MoE."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from plain_moe import assert_is_sum, batch, expert
from ranks import DEVICE, run
from test_backend import IS_CUDA, join, needs_gpu
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import gin_rt.moe

RANKS = 2
HIDDEN = 40
TOPK = 2
EXPERTS = 5
# Inductor takes a minute to compile for the CPU.
COMPILER = os.environ.get("TEST_COMPILER", "inductor" if IS_CUDA else "aot_eager")


def expert_of_each_row(ep, routing):
    rows = torch.arange(ep.rows, dtype=torch.int32, device=DEVICE)
    return ep.local_experts.start + torch.bucketize(rows, routing.offsets, right=True) - 1


def parallel_layers(ep, gains, batches):
    """Two layers in which an expert scales its channels. The micro-batches' calls are interleaved."""
    xs = [x for x, _, _ in batches]
    for layer in range(2):
        sent = [ep.dispatch(x, ids.roll(layer, 0)) for x, (_, ids, _) in zip(xs, batches, strict=True)]
        outputs = [
            (rows * gains[layer, expert_of_each_row(ep, routing)]).bfloat16() for rows, routing in sent
        ]
        xs = [ep.combine(outputs[it], batches[it][2], sent[it][1]) for it in range(len(batches))]
    return xs


def recomputed_layers(ep, gains, batches):
    return checkpoint(functools.partial(parallel_layers, ep), gains, batches, use_reentrant=False)


def plain_layers(gains, x, ids, weights):
    for layer in range(2):
        chosen = ids.roll(layer, 0)
        x = (x[:, None] * gains[layer, chosen] * (weights * (chosen >= 0))[..., None]).sum(1)
    return x


def micro_batches(seed, rank, lengths):
    batches = [
        batch(10 * seed + it, rank, length, HIDDEN, TOPK, EXPERTS) for it, length in enumerate(lengths)
    ]
    batches[0].ids[:1] = 3  # A token that names one expert twice.
    return [(x.requires_grad_(), ids, weights.requires_grad_()) for x, ids, weights in batches]


def loss_of(outputs):
    return sum((out.float() * torch.linspace(-1, 2, HIDDEN, device=DEVICE)).sum() for out in outputs)


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.float() - expected).norm() <= 0.015 * expected.norm()


def assert_matches_plain_layers(ep, seed, lengths, gains, batches, outputs):
    """`lengths` has each rank's numbers of tokens."""
    plain_gains = gains.detach().clone().requires_grad_()
    for rank in range(RANKS):
        for it, (x, ids, weights) in enumerate(micro_batches(seed, rank, lengths[rank])):
            x = x.detach().float().requires_grad_()
            out = plain_layers(plain_gains, x, ids, weights)
            loss_of([out]).backward()
            if rank == dist.get_rank():
                assert_near(outputs[it], out)
                assert_near(batches[it][0].grad, x.grad)
                assert_near(batches[it][2].grad, weights.grad)
    own = slice(ep.local_experts.start, ep.local_experts.stop)
    assert_near(gains.grad[:, own], plain_gains.grad[:, own])


def new_gains():
    return (
        torch.rand(2, EXPERTS, HIDDEN, generator=torch.Generator().manual_seed(0)).to(DEVICE).requires_grad_()
    )


def new_ep(**options):
    return gin_rt.moe.ExpertParallel(
        tokens=9, hidden=HIDDEN, topk=TOPK, experts=EXPERTS, device=DEVICE, **options
    )


def training(options, is_compiled, recomputes=False):
    rank = join()
    ep = new_ep(**options)
    layers = parallel_layers
    if recomputes:
        layers = recomputed_layers
    if is_compiled:
        layers = torch.compile(layers, fullgraph=True, backend=COMPILER)
    for seed, lengths in enumerate(
        [[[9, 4], [3, 6]]] if is_compiled else [[[9, 4], [3, 6]], [[5, 0], [1, 9]]]
    ):
        gains = new_gains()
        batches = micro_batches(seed, rank, lengths[rank])
        outputs = layers(ep, gains, batches)
        loss_of(outputs).backward()
        assert_matches_plain_layers(ep, seed, lengths, gains, batches, outputs)
    dist.barrier()


@pytest.mark.parametrize(
    ("options", "path"), [({}, "direct"), ({"alignment": 8}, "tcp"), ({"mode": "decode"}, "direct")]
)
def test_outputs_and_gradients_match(options, path):
    run(RANKS, training, options, False, env={"GIN_TRANSPORT": path})


def test_outputs_and_gradients_match_when_compiled():
    run(RANKS, training, {}, True)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_outputs_and_gradients_match_with_activation_checkpoints(is_compiled):
    run(RANKS, training, {}, is_compiled, True)


def training_in_a_graph(mode):
    rank = join()
    ep = new_ep(mode=mode)
    lengths = [[9, 4], [3, 6]]
    gains = new_gains()
    batches = micro_batches(0, rank, lengths[rank])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = parallel_layers(ep, gains, batches)
        loss_of(outputs).backward()
    for seed in [1, 2]:
        for kept, new in zip(batches, micro_batches(seed, rank, lengths[rank]), strict=True):
            for tensor, values in zip(kept, new, strict=True):
                tensor.data.copy_(values)
        # A replay may come between another dispatch and its combine.
        given = batch(seed, rank, 7, HIDDEN, TOPK, EXPERTS)
        rows, routing = ep.dispatch(given.x, given.ids)
        graph.replay()
        results = expert(expert_of_each_row(ep, routing), rows).bfloat16()
        assert_is_sum(ep.combine(results, given.weights, routing), given)
        assert_matches_plain_layers(ep, seed, lengths, gains, batches, outputs)
    dist.barrier()


@needs_gpu
@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_a_training_step_can_be_captured(mode):
    run(RANKS, training_in_a_graph, mode)


def inference():
    rank = join()
    ep = new_ep(backward=False, mode="decode")

    def layer(x, ids, weights):
        rows, routing = ep.dispatch(x, ids)
        return ep.combine(expert(expert_of_each_row(ep, routing), rows).bfloat16(), weights, routing)

    given = batch(0, rank, 7, HIDDEN, TOPK, EXPERTS)
    assert_is_sum(layer(*given), given)
    assert_is_sum(torch.compile(layer, fullgraph=True, backend=COMPILER)(*given), given)

    _, stale = ep.dispatch(given.x, given.ids)
    rows, routing = ep.dispatch(given.x, given.ids)
    ep.outputs.copy_(expert(expert_of_each_row(ep, routing), rows))
    with pytest.raises(ValueError, match="directly follow"):
        ep.combine(ep.outputs, given.weights, stale)
    ep.combine(ep.outputs, given.weights, routing, out := torch.empty_like(given.x))
    assert_is_sum(out, given)
    with pytest.raises(ValueError, match="backward=False"):
        ep.dispatch(given.x.clone().requires_grad_(), given.ids)
    dist.barrier()


def test_inference_needs_no_copies():
    run(RANKS, inference)


def in_other_modes():
    rank = join()
    ep = new_ep()
    (x, ids, weights), other = micro_batches(0, rank, [7, 9])

    def layer(x, ids, weights):
        rows, routing = ep.dispatch(x, ids)
        return ep.combine(rows * rows, weights, routing)

    def assert_gradients_match(out):
        plain = x.float() ** 2 * (weights * (ids >= 0)).sum(1, keepdim=True)
        expected = torch.autograd.grad(loss_of([plain]), [x, weights])
        for _ in range(2):
            with torch.no_grad():
                assert not layer(*other).requires_grad
            actual = torch.autograd.grad(loss_of([out]), [x, weights], retain_graph=True)
            assert_near(actual[0], expected[0].float())
            assert_near(actual[1], expected[1])

    assert_gradients_match(layer(x, ids, weights))
    with torch.autograd.graph.saved_tensors_hooks(lambda it: it.detach().clone(), lambda it: it):
        out = layer(x, ids, weights)
    assert_gradients_match(out)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(out.sum(), weights, create_graph=True)

    with pytest.raises(ValueError, match="backward=False"):
        ep.outputs.zero_()

    # A selective checkpoint can keep the operators' results only if it sees them.
    seen = set()

    def policy(context, operator, *args, **options):
        seen.add(str(operator))
        return CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    checkpoint(layer, x, ids, weights, use_reentrant=False, context_fn=contexts)
    assert {"gin_rt.dispatch.default", "gin_rt.combine.default"} <= seen
    dist.barrier()


def test_gradients_match_from_a_retained_or_offloaded_graph():
    run(RANKS, in_other_modes)


def beyond_capacity():
    ep = new_ep(capacity=4)
    x = torch.ones(9, HIDDEN, dtype=torch.bfloat16, device=DEVICE)
    with pytest.raises(gin_rt.Error, match="capacity"):
        ep.dispatch(x, torch.zeros(9, TOPK, dtype=torch.int64, device=DEVICE))[0].tolist()


def test_tokens_are_never_dropped_silently():
    run(1, beyond_capacity)


def test_the_example_trains():
    example = Path(__file__).parents[1] / "examples/moe_layer.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", example]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=400).stdout
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < 0.5 * losses[0]
