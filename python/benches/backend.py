"""Times the `torch.distributed` backend beside gloo, NCCL and gin-rt's Rust calls, and judges its targets.

    python backend.py cpu                     # beside gloo
    benches/with-mps python backend.py gpu    # beside NCCL and `gin bench`, with all ranks on one GPU

Both also time how soon the death of a rank raises on the others. The exit status is 1 if a target is missed.
"""

import argparse
import functools
import json
import multiprocessing
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import gin_rt.torch

CPU_SIZES = [1024 * 4**power for power in range(9)]
GPU_SIZES = [1 << 10, 64 << 10, 1 << 20, 16 << 20]
ROUNDS = 7
# The Rust call and the backend have different defaults, so both are given this many.
SMS = 32


def elements(rank: int, size: int, device: str) -> torch.Tensor:
    """Small whole numbers, so that sums are exact in any order."""
    return ((torch.arange(size // 4, device=device) * 7 + rank * 13) % 251).float()


def of_all(size: int, device: str) -> torch.Tensor:
    return torch.stack([elements(rank, size, device) for rank in range(dist.get_world_size())])


def slowest(microseconds: float) -> float:
    value = torch.tensor(microseconds)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


def check(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(actual, expected):
        sys.exit(f"wrong results at {actual.nbytes} bytes")


def host_time(call: Callable[[], object], calls: int) -> float:
    """The microseconds for each call, on the slowest rank."""
    dist.barrier()
    call()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    return slowest(1e6 * (time.perf_counter() - started) / calls)


def beside_gloo() -> list[tuple[str, float, float]]:
    rank = dist.get_rank()
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    rows = []
    for size in CPU_SIZES:
        size -= size % (4 * dist.get_world_size())
        calls = max(1, min(50, (4 << 20) // size))
        everyone = of_all(size, "cpu")
        x = everyone[rank].clone()
        out = torch.empty_like(x)
        sums: list[list[float]] = [[], []]
        exchanges: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for place, group in enumerate(groups):
                dist.all_reduce(out.copy_(x), group=group)
                check(out, everyone.sum(0))
                sums[place].append(host_time(functools.partial(dist.all_reduce, out, group=group), calls))
                exchange = functools.partial(dist.all_to_all_single, out.zero_(), x, group=group)
                exchanges[place].append(host_time(exchange, calls))
                check(out, everyone.view(len(everyone), len(everyone), -1)[:, rank].flatten())
        for name, (own, peer) in [("all_reduce", sums), ("all_to_all_single", exchanges)]:
            rows.append((f"{name}, {size} bytes", statistics.median(own), statistics.median(peer)))
    return rows


def beside_nccl() -> list[tuple[str, float, float]]:
    # NCCL takes two ranks on one GPU only if they seem to be on different hosts.
    os.environ |= {
        "NCCL_HOSTID": f"rank{dist.get_rank()}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    groups = [dist.group.WORLD, dist.new_group(backend="nccl")]
    everyone = of_all(1024, "cuda")

    def synchronous(x: torch.Tensor, group: Any) -> None:
        dist.all_reduce(x, dist.ReduceOp.MAX, group)

    def asynchronous(x: torch.Tensor, group: Any) -> None:
        dist.all_reduce(x, dist.ReduceOp.MAX, group, async_op=True).wait()

    rows = []
    for name, call in [("all_reduce", synchronous), ("the same with async_op and wait", asynchronous)]:
        times: list[list[float]] = [[], []]
        for _ in range(3 * ROUNDS):
            for place, group in enumerate(groups):
                x = everyone[dist.get_rank()].clone()
                # These are too few calls to fill any queue, so the host never waits for the GPU.
                times[place].append(host_time(functools.partial(call, x, group), 50))
                check(x, everyone.amax(0))
        rows.append((name, statistics.median(times[0]), statistics.median(times[1])))
    return rows


def graph_calls(size: int) -> int:
    return 200 if size < 16 << 20 else 40


def gpu_times() -> list[float]:
    group = dist.new_group(pg_options=gin_rt.torch.Options(sms=SMS))
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    medians = []
    for size in GPU_SIZES:
        everyone = of_all(size, "cuda")
        x = everyone[dist.get_rank()].clone()
        dist.all_reduce(x, dist.ReduceOp.MAX, group)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(graph_calls(size)):
                dist.all_reduce(x, dist.ReduceOp.MAX, group)
        times = []
        for _ in range(ROUNDS):
            x.copy_(everyone[dist.get_rank()])
            # One replay goes untimed, so that the ranks are in step and the host is ahead of the GPU.
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            check(x, everyone.amax(0))
            times.append(slowest(1e3 * start.elapsed_time(end) / graph_calls(size)))
        medians.append(statistics.median(times))
    return medians


def rust_times(gin: list[str], ranks: int) -> list[float]:
    times = []
    for sizes in [GPU_SIZES[:-1], GPU_SIZES[-1:]]:
        flags = f"--backend cuda --op max --sms {SMS} --calls {graph_calls(sizes[0])} --json --sizes"
        bench = [*gin, "bench", "allreduce", *flags.split(), ",".join(map(str, sizes))]
        output = subprocess.check_output([*gin, "run", "-n", str(ranks), "--", *bench], text=True)
        times += [
            json.loads(line[line.index("{") :])["p50_us"] for line in output.splitlines() if "{" in line
        ]
    return times


def seconds_until_a_death_raises(device: str) -> float:
    """Rank 1 is killed between the forward and the backward pass of a DDP step. This is rank 0's delay."""
    store = dist.group.WORLD.get_group_store()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256, device=device))
    try:
        for step in range(6):
            loss = model(torch.ones(8, 256, device=device)).sum()
            if (dist.get_rank(), step) == (1, 4):
                loss.item()
                store.set("killed at", str(time.monotonic()))
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            loss.item()
    except RuntimeError as error:
        now = time.monotonic()
        if "rank 1" in str(error):
            return now - float(store.get("killed at"))
        raise
    sys.exit("the death raised no error")


def run_rank(rank: int, ranks: int, folder: str, device: str, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gin", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    measured: dict[str, Any] = {}
    if device == "cpu":
        measured["gloo"] = beside_gloo()
    else:
        measured["gpu"] = gpu_times()
        measured["NCCL"] = beside_nccl()
    measured["death"] = seconds_until_a_death_raises(device)
    if rank == 0:
        results.send(measured)
    os._exit(0)  # gloo and NCCL cannot shut down without rank 1.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--gin", default=f"{sys.executable} -m gin_rt", help="the gin command")
    arguments = parser.parse_args()
    device = "cuda" if arguments.device == "gpu" else "cpu"

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=run_rank, args=(rank, arguments.ranks, folder, device, sender))
            for rank in range(arguments.ranks)
        ]
        for process in processes:
            process.start()
        sender.close()
        measured = receiver.recv()
        for process in processes:
            process.join()

    # Each row has gin's time, what it stands beside, and the most that their ratio may be.
    rows = [("until a death raises", 1e6 * measured["death"], "a second", 1e6, 1.0)]
    for peer, what in [("gloo", "time"), ("NCCL", "host time")]:
        rows += [(f"{what} of {name}", own, peer, other, 1.0) for name, own, other in measured.get(peer, [])]
    if device == "cuda":
        rust = rust_times(shlex.split(arguments.gin), arguments.ranks)
        for size, own, other in zip(GPU_SIZES, measured["gpu"], rust, strict=True):
            rows.append((f"GPU time of all_reduce, {size} bytes", own, "Rust", other, 1.05))
    for name, own, peer, other, most in rows:
        verdict = "met" if own <= most * other else "MISSED"
        print(
            f"{name:48} {own:10.1f} us, {peer} {other:10.1f} us: {own / other:.2f}, at most {most}: {verdict}"
        )
    return any(own > most * other for _, own, _, other, most in rows)


if __name__ == "__main__":
    sys.exit(main())
