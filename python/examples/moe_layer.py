"""Trains a mixture-of-experts layer whose experts are divided among the ranks.

    torchrun --nproc-per-node 2 moe_layer.py

Every rank has its own tokens, its own experts, and a copy of the router. It runs on GPUs if there are any.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gin_rt.torch  # noqa: F401  (It registers the backend.)
from gin_rt.moe import ExpertParallel

TOKENS = 64
HIDDEN = 32
TOPK = 2
EXPERTS = 8
STEPS = 60


class MoeLayer(nn.Module):
    """Sends each token to the experts that the router picks, and returns their weighted sum."""

    def __init__(self, ep: ExpertParallel) -> None:
        super().__init__()
        self.ep = ep
        self.router = nn.Linear(HIDDEN, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(HIDDEN, 4 * HIDDEN), nn.ReLU(), nn.Linear(4 * HIDDEN, HIDDEN))
            for _ in ep.local_experts
        )

    def forward(self, x: Tensor) -> Tensor:
        scores, ids = self.router(x).topk(TOPK)
        rows, routing = self.ep.dispatch(x.bfloat16(), ids)

        # Each expert's rows follow the previous expert's, and the rest are unused. Reading the counts makes the
        # host wait. A grouped GEMM would read them on the GPU instead.
        counts = routing.counts.tolist()
        *groups, unused = rows.float().split([*counts, len(rows) - sum(counts)])
        outputs = [expert(group) for expert, group in zip(self.experts, groups, strict=True)]

        return self.ep.combine(torch.cat([*outputs, unused]).bfloat16(), scores.softmax(-1), routing).float()


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gin")
    torch.manual_seed(dist.get_rank())

    ep = ExpertParallel(tokens=TOKENS, hidden=HIDDEN, topk=TOPK, experts=EXPERTS, device=device)
    layer = MoeLayer(ep).to(device)
    for parameter in layer.router.parameters():
        dist.broadcast(parameter.detach(), src=0)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)

    for step in range(STEPS + 1):
        x = torch.randn(TOKENS, HIDDEN, device=device)
        loss = nn.functional.mse_loss(layer(x), x.roll(1, dims=1).abs()) / dist.get_world_size()
        loss.backward()
        # An expert's gradients already cover all ranks' tokens. The router's cover only this rank's.
        for parameter in layer.router.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()

        if step % 10 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total.item():.4f}")

    ep.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
