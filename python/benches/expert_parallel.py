"""The host time of `gin_rt.moe`'s calls outside a graph. The exit status is 1 if a target is missed.

benches/with-mps torchrun --nproc-per-node 2 expert_parallel.py
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist

import gin_rt.torch  # noqa: F401
from gin_rt.moe import ExpertParallel

TOKENS = 16
HIDDEN = 7168
TOPK = 8
EXPERTS = 64
# Few enough that the host never waits for the GPU.
STEPS = 20
MOST_MICROSECONDS = 12


def host_times(backward: bool, is_in_place: bool, device: str) -> tuple[float, float]:
    """The median microseconds of a dispatch and of a combine. In place, the combine is given `ep.outputs` and `out`."""
    ep = ExpertParallel(
        tokens=TOKENS,
        hidden=HIDDEN,
        topk=TOPK,
        experts=EXPERTS,
        device=device,
        backward=backward,
        mode="prefill" if backward else "decode",
    )
    x = torch.randn(TOKENS, HIDDEN, device=device).bfloat16().requires_grad_(backward)
    ids = torch.rand(TOKENS, EXPERTS, device=device).topk(TOPK).indices
    weights = torch.full((TOKENS, TOPK), 1 / TOPK, device=device)
    kept = torch.empty_like(x) if is_in_place else None
    dispatches = []
    combines = []
    for _ in range(20):
        dist.barrier()
        for _ in range(STEPS):
            started = time.perf_counter()
            rows, routing = ep.dispatch(x, ids)
            dispatched = time.perf_counter()
            outputs = ep.outputs.copy_(rows) if is_in_place else rows
            computed = time.perf_counter()
            out = ep.combine(outputs, weights, routing, kept)
            combines.append(time.perf_counter() - computed)
            dispatches.append(dispatched - started)
        if not torch.equal(out, x):
            sys.exit("wrong sums")
    dist.barrier()
    ep.close()
    return 1e6 * statistics.median(dispatches), 1e6 * statistics.median(combines)


def main() -> bool:
    dist.init_process_group("gin")
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    is_missed = False
    for case, backward, is_in_place in [
        ("inference, in place", False, True),
        ("inference", False, False),
        ("training", True, False),
    ]:
        for name, own in zip(["dispatch", "combine"], host_times(backward, is_in_place, device), strict=True):
            is_missed |= own > MOST_MICROSECONDS
            verdict = "MISSED" if own > MOST_MICROSECONDS else "met"
            if dist.get_rank() == 0:
                print(f"{name:8} for {case:20} {own:6.1f} us, at most {MOST_MICROSECONDS}: {verdict}")
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    return is_first and is_missed


if __name__ == "__main__":
    sys.exit(main())
