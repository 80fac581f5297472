"""DDP and FSDP2 on the backend."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import training
from ranks import DEVICE, DIED, run
from test_backend import die, join


def test_ddp_and_fsdp2_follow_the_losses_of_gloo_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", training.__file__]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=400).stdout
    losses = json.loads(output.splitlines()[-1])
    for kind in ["ddp", "fsdp"]:
        assert losses[f"{kind} on gin"] == pytest.approx(losses[f"{kind} on gloo"], rel=1e-4)
        assert losses[f"{kind} on gin"][-1] < 0.7 * losses[f"{kind} on gin"][0]


def compiled_ddp():
    rank = join()
    # DDP broadcasts the buffers of this layer from C++, below the compiled function.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(3, device=DEVICE))
    torch.compile(model, backend="aot_eager")(torch.rand(2 + rank, 3, device=DEVICE)).sum().backward()
    assert model.module.bias.grad.tolist() == [2.5] * 3
    dist.destroy_process_group()


def test_ddp_can_be_compiled():
    run(2, compiled_ddp)


def with_uneven_inputs():
    rank = join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, device=DEVICE))
    gradients = []
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model.zero_grad()
            model(torch.tensor([[2.0 + 4 * rank]], device=DEVICE)).backward()
            gradients.append(model.module.weight.grad.item())
    dist.destroy_process_group()
    return gradients


def test_ddp_averages_over_the_ranks_that_still_have_inputs():
    assert run(2, with_uneven_inputs, timeout=100) == [[4], [4, 6]]


def until_a_rank_dies(kind):
    rank = join()
    steps = []

    def after_forward(step):
        steps.append(step)
        if (rank, step) == (1, 3):
            die()

    # DDP gets the error through a future, which keeps only its text.
    with pytest.raises(RuntimeError, match="rank 1"):
        training.train(kind, after_forward)
    dist.destroy_process_group()
    return steps[-1]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_rank_that_is_killed_in_a_step_ends_that_step_on_the_others(kind):
    assert run(3, until_a_rank_dies, kind, may_die=[1]) == [3, DIED, 3]
