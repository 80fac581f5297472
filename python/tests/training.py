"""Trains a small model with DDP and FSDP2. Under torchrun, it prints the losses on "gloo" and on "gin"."""

import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gin_rt.torch  # noqa: F401

DEVICE = torch.device("cuda:0" if os.environ.get("GIN_BACKEND") == "cuda" else "cpu")
STEPS = 12


def model_for(kind):
    # DDP must make all ranks start from rank 0's weights.
    torch.manual_seed(dist.get_rank() if kind == "ddp" else 0)
    blocks = [
        nn.Sequential(nn.Linear(61, 301), nn.GELU(), nn.Linear(301, 61), nn.LayerNorm(61)) for _ in range(3)
    ]
    model = nn.Sequential(*blocks, nn.Linear(61, 61)).to(DEVICE)
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    return model


def train(kind, after_forward=lambda step: None):
    """The mean loss of each step. It uses plain SGD, which would show gradients of the wrong scale."""
    model = model_for(kind)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    generator = torch.Generator().manual_seed(100 + dist.get_rank())
    losses = []
    for step in range(STEPS):
        x = torch.randn(32, 61, generator=generator).to(DEVICE)
        loss = nn.functional.mse_loss(model(x), x.abs())
        after_forward(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
    return losses


if __name__ == "__main__":
    results = {}
    # The second "gin" finds the first one's keys in torchrun's store.
    for backend, kinds in [("gin", ["ddp"]), ("gloo", ["ddp", "fsdp"]), ("gin", ["fsdp"])]:
        dist.init_process_group(backend)
        results |= {f"{kind} on {backend}": train(kind) for kind in kinds}
        if dist.get_rank() == 0 and len(results) == 4:
            print(json.dumps(results))
        dist.destroy_process_group()
