"""MoE decode from Python, beside DeepEP and beside the Rust calls, with all ranks on one GPU.

    benches/with-mps python python/benches/moe_decode.py --deepep ../DeepEP

It needs nvcc. The rounds, the stand-in experts and the time stamps are those of the DeepEP peer in benches/peers.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import gin_rt
from gin_rt import deep_ep

ROOT = Path(__file__).parents[2]
HIDDEN = 7168
TOPK = 8
WARMUP = 10
ROUNDS = WARMUP + 100
# A graph has many layers. What orders it among the plan's other calls is in only its first round.
ROUNDS_PER_GRAPH = 10
TOKENS = [1, 16, 128]
# The ranks and their experts. All of DeepEP's blocks must be resident, so 8 ranks of 256 experts do not fit.
TEAMS = {2: 256, 4: 256, 8: 128}
# Where the experts' outputs are: in an ordinary tensor, the same with both calls in halves, and in gin-rt's.
WAYS = ["ordinary", "hooks", "zero_copy"]
# The steps of a run on the host's clock. They are few enough that no stream is ever full.
HOST_STEPS = 80

MOST_BESIDE_DEEPEP = 0.5
MOST_BESIDE_RUST = 1.05
MOST_HOST_US = 12

# The µs of a dispatch plus a combine, by way and number of tokens.
Steps = dict[tuple[str, int], float]


def batch(tokens: int, experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Small integers, with a 7 in each group of 128, are exact in FP8."""
    x = torch.randint(-7, 8, (tokens, HIDDEN), device="cuda").bfloat16()
    x[:, ::128] = 7
    ids = torch.rand(tokens, experts, device="cuda").topk(TOPK).indices
    return x, ids, torch.rand(tokens, TOPK, device="cuda") + 0.5


def check(sums: torch.Tensor, expected: torch.Tensor) -> None:
    if not ((sums - expected).abs() <= expected.abs() / 80).all():
        raise RuntimeError("a combine gave wrong sums")


class Rank:
    """One process of a team."""

    def __init__(self, rank: int, ranks: int, folder: str) -> None:
        dist.init_process_group("gloo", f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
        torch.manual_seed(rank)
        self.rank = rank
        self.ranks = ranks
        self.experts = TEAMS[ranks]
        self.buffer = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True)
        self.comm = gin_rt.Communicator(dist.group.WORLD)
        self.kernels = ctypes.CDLL(f"{folder}/kernels.so")
        own = self.comm.empty(ranks, self.kernels.stopwatch_words(), dtype=torch.int64)
        self.stopwatches: torch.Tensor = self.comm.peer_view(own, 0)

    def launch(self, name: str, *arguments: Any) -> None:
        values = [ctypes.c_void_p(it.data_ptr()) if torch.is_tensor(it) else it for it in arguments]
        getattr(self.kernels, name)(*values, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))

    def timed(self, call: Callable[[], Any]) -> Any:
        """Queues a call and its hook as one lap."""
        self.launch("queue_start_lap", self.stopwatches, self.rank, self.ranks)
        results = call()
        if results[-1] is not None:
            results[-1]()
        self.launch("queue_end_lap", self.stopwatches, self.rank)
        return results

    def queue_round(
        self, way: str, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        buffer = self.buffer
        has_hook = way == "hooks"
        zero_copy = way == "zero_copy"
        most_tokens = (len(x) + 1) // 2 * 2
        (rows, scales), counts, handle, _, _ = self.timed(
            lambda: buffer.low_latency_dispatch(x, ids, most_tokens, self.experts, return_recv_hook=has_hook)
        )
        outputs = buffer.get_next_low_latency_combine_buffer(handle) if zero_copy else x.new_empty(rows.shape)
        shape = (self.rank, self.ranks, self.experts, len(x), self.comm.sms)
        self.launch("queue_experts", rows, scales, counts, outputs, *shape)
        return self.timed(
            lambda: buffer.low_latency_combine(
                outputs, ids, weights, handle, zero_copy=zero_copy, return_recv_hook=has_hook
            )
        )[0]

    def meet(self) -> None:
        torch.cuda.synchronize()
        self.comm.host_barrier()

    def capture(self, queue_round: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        """A graph of several rounds, and the result of the last."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [queue_round() for _ in range(ROUNDS_PER_GRAPH)]
        return graph, results[-1]

    def replay(self, graph: torch.cuda.CUDAGraph) -> float:
        """The median µs of a round's first lap plus that of its second. Each lap counts its slowest rank."""
        self.stopwatches[self.rank].zero_()
        self.meet()
        for _ in range(ROUNDS // ROUNDS_PER_GRAPH):
            graph.replay()
        self.meet()
        # A stopwatch has two words before its laps.
        slowest = self.stopwatches[:, 2 + 2 * WARMUP : 2 + 2 * ROUNDS].amax(0).tolist()
        self.meet()
        return float(statistics.median(slowest[::2]) + statistics.median(slowest[1::2])) / 1e3

    def gpu_time(self, way: str, tokens: int, repeats: int) -> float:
        """The µs of a dispatch plus a combine. Each run has new data."""
        x, ids, weights = given = batch(tokens, self.experts)
        graph, sums = self.capture(lambda: self.queue_round(way, *given))
        runs = []
        for _ in range(repeats):
            for tensor, values in zip(given, batch(tokens, self.experts), strict=True):
                tensor.copy_(values)
            runs.append(self.replay(graph))
            check(sums, x * ((1 + ids % 5) * weights).sum(1, keepdim=True))
        return statistics.median(runs)

    def host_time(self, step: Callable[[], torch.Tensor], expected: torch.Tensor, repeats: int) -> float:
        """The µs to queue half a step. The ranks take turns, so the last one's calls run as it queues them."""
        runs = []
        step()
        self.meet()
        for _ in range(1 + repeats):
            for turn in range(self.ranks):
                if turn == self.rank:
                    started = time.perf_counter()
                    for _ in range(HOST_STEPS):
                        sums = step()
                    runs.append((time.perf_counter() - started) * 1e6 / HOST_STEPS / 2)
                self.comm.host_barrier()
            self.meet()
            check(sums, expected)
        return statistics.median(runs[1:])

    def host_times(self, repeats: int) -> dict[str, float]:
        """Steps of one token, whose experts all put out ones."""
        x, ids, weights = batch(1, self.experts)
        moe = gin_rt.Moe(
            self.comm, tokens=2, hidden=HIDDEN, topk=TOPK, experts=self.experts, dtype="float8_e4m3fn"
        )
        outputs = x.new_ones((self.experts // self.ranks, self.ranks * 2, HIDDEN))
        out = torch.empty_like(x)

        def native() -> torch.Tensor:
            return moe.combine(outputs, weights, moe.dispatch(x, ids), out)

        def drop_in() -> torch.Tensor:
            handle = self.buffer.low_latency_dispatch(x, ids, 2, self.experts)[2]
            return self.buffer.low_latency_combine(outputs, ids, weights, handle, out=out)[0]

        steps = {"gin_rt.Moe": native, "the drop-in": drop_in}
        return {name: self.host_time(step, weights.sum(), repeats) for name, step in steps.items()}


class Times(NamedTuple):
    """One team's µs."""

    on_gpu: Steps
    on_host: dict[str, float]


def run_rank(rank: int, ranks: int, folder: str, repeats: int) -> Times:
    this = Rank(rank, ranks, folder)
    times = Times({}, this.host_times(repeats) if ranks == 2 else {})
    for tokens in TOKENS:
        for way in WAYS:
            times.on_gpu[way, tokens] = this.gpu_time(way, tokens, repeats)
    this.buffer.destroy()
    this.comm.close()
    return times


def json_rows(command: list[Any], **variables: str) -> list[Any]:
    output = subprocess.check_output([str(word) for word in command], env=os.environ | variables, text=True)
    return [json.loads(line) for line in output.splitlines()]


def deepep_times(folder: Path, teams: list[int], repeats: int) -> dict[int, Steps]:
    """DeepEP's times for each team. Its `zero_copy` is not timed, so that way has the ordinary time."""
    shapes = [f"{ranks},{TEAMS[ranks]},{tokens}" for ranks in teams for tokens in TOKENS]
    command = [ROOT / "benches/peers/run", "deepep", repeats, *shapes, "halves", *shapes]
    ways = {"deepep.step": ["ordinary", "zero_copy"], "deepep.halves.step": ["hooks"]}
    times: dict[int, Steps] = {ranks: {} for ranks in teams}
    # Its ranks are streams of one process, which needs no MPS.
    for row in json_rows(command, DEEPEP_DIR=str(folder.resolve()), CUDA_MPS_PIPE_DIRECTORY=os.devnull):
        for way in ways.get(row["name"], []):
            times[row["shape"]["ranks"]][way, row["shape"]["tokens"]] = statistics.median(row["runs"])
    return times


def rust_times(ranks: int) -> Steps:
    """The same steps by `gin bench`. For each size it prints a dispatch, a combine and a combine in place."""
    shape = ["--ranks", ranks, "--experts", TEAMS[ranks], "--tokens", ",".join(map(str, TOKENS))]
    command = [sys.executable, "-m", "gin_rt", "bench", "moe", "--processes", "--variant", "columns"]
    rows = json_rows([*command, *shape, "--json"], GIN_BACKEND="cuda")
    calls = iter(row["p50_us"] for row in rows)
    steps = {}
    for tokens, dispatch, combine, in_place in zip(TOKENS, calls, calls, calls, strict=True):
        steps["ordinary", tokens] = dispatch + combine
        steps["zero_copy", tokens] = dispatch + in_place
    return steps


def compare(title: str, ours: Steps, theirs: Steps) -> Steps:
    """Prints a table of both, and returns the ratios."""
    ratios = {step: ours[step] / theirs[step] for step in theirs}
    print(title)
    for tokens in TOKENS:
        steps = [step for step in ours if step in theirs and step[1] == tokens]
        cells = [f"{it[0]} {ours[it]:5.1f} / {theirs[it]:5.1f} = {ratios[it]:.2f}" for it in steps]
        print(f"{tokens:5} tokens:", *cells, sep="   ", flush=True)
    return ratios


def judge(name: str, value: float, most: float) -> bool:
    print(f"{name}: {value:.2f}, at most {most}: {'met' if value <= most else 'missed'}")
    return value <= most


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--deepep", type=Path, required=True, help="a copy of DeepEP's source, at commit dd758ca"
    )
    parser.add_argument("--ranks", type=int, nargs="+", choices=list(TEAMS), default=list(TEAMS))
    parser.add_argument("--repeats", type=int, default=3)
    settings = parser.parse_args()

    deepep = deepep_times(settings.deepep, settings.ranks, settings.repeats)
    beside_deepep = []
    beside_rust: list[float] = []
    host_times: dict[str, float] = {}
    print("A dispatch plus a combine, in µs: the drop-in's / the other's")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".cu")
        flags = ["-std=c++17", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, source, "-o", f"{folder}/kernels.so"], check=True)
        for ranks in settings.ranks:
            with ProcessPoolExecutor(ranks, multiprocessing.get_context("fork")) as pool:
                started = [
                    pool.submit(run_rank, rank, ranks, folder, settings.repeats) for rank in range(ranks)
                ]
                times = [each.result() for each in started][-1]
            ratios = compare(f"{ranks} ranks, beside DeepEP", times.on_gpu, deepep[ranks])
            beside_deepep += [ratios["ordinary", tokens] for tokens in TOKENS]
            beside_rust += compare(f"{ranks} ranks, beside Rust", times.on_gpu, rust_times(ranks)).values()
            host_times |= times.on_host

    verdicts = [
        judge("Ordinary tensors beside DeepEP, at worst", max(beside_deepep), MOST_BESIDE_DEEPEP),
        judge(
            "GPU time beside the Rust calls', at worst",
            max(beside_rust),
            MOST_BESIDE_RUST,
        ),
        *(judge(f"Host µs for a call of {name}", us, MOST_HOST_US) for name, us in host_times.items()),
    ]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
