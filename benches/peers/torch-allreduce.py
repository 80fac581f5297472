"""PyTorch's symmetric-memory allreduce among four processes on one GPU.

Usage: torch-allreduce.py REPEATS BYTES...
"""

import json
import statistics
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

RANKS = 4


def elements(rank: int, count: int) -> torch.Tensor:
    """Small whole numbers, so that sums are exact in any order."""
    return ((torch.arange(count, device="cuda") * 7 + rank * 13) % 251).float()


def time_round(graph: torch.cuda.CUDAGraph, calls: int) -> float:
    """The microseconds for each call of one replay, on the slowest rank."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    dist.barrier()
    # One replay goes untimed, so that the ranks are in step and the host is ahead of the GPU.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    slowest = torch.tensor(1e3 * start.elapsed_time(end) / calls)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def measure(send: torch.Tensor, is_in_place: bool, repeats: int) -> list[float]:
    """Times two shots in place, or one shot into an ordinary tensor."""
    count = send.numel()
    calls = min(max((16 << 20) // send.nbytes, 2), 20)
    group = dist.group.WORLD.group_name
    result = send if is_in_place else torch.empty(count, device="cuda")
    expected = torch.stack([elements(rank, count) for rank in range(RANKS)]).sum(0)
    if is_in_place:
        # Each further call of the two replays multiplies the sums by a power of two, which is exact.
        expected *= float(RANKS ** (2 * calls - 1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            if is_in_place:
                torch.ops.symm_mem.two_shot_all_reduce_(send, "sum", group)
            else:
                torch.ops.symm_mem.one_shot_all_reduce_out(send, "sum", group, result)

    runs = []
    for _ in range(repeats):
        rounds = []
        for _ in range(5):
            result.zero_()
            send.copy_(elements(dist.get_rank(), count))
            torch.cuda.synchronize()
            rounds.append(time_round(graph, calls))
            if not torch.equal(result, expected):
                sys.exit(f"wrong sums at {send.nbytes} bytes")
        runs.append(statistics.median(rounds))
    return runs


def run_rank(rank: int, store: str, repeats: int, sizes: list[int]) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    torch.cuda.set_device(0)
    memory = symm_mem.empty(max(sizes) // 4, dtype=torch.float32, device="cuda:0")
    symm_mem.rendezvous(memory, dist.group.WORLD)
    for size in sizes:
        for is_in_place, note in [(False, "one shot"), (True, "two shots, in place")]:
            runs = measure(memory[: size // 4], is_in_place, repeats)
            sample = {"name": "torch.allreduce", "bytes": size, "unit": "us", "runs": runs}
            if rank == 0:
                line = sample | {"note": f"PyTorch {torch.__version__}, {note}"}
                print(json.dumps(line, separators=(",", ":")), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    repeats, *sizes = (int(argument) for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (f"{folder}/store", repeats, sizes), nprocs=RANKS)
