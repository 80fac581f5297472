"""Runs a test's ranks as processes, with the variables that torchrun would give them.

They are forked from one server that has imported torch, so each starts in milliseconds.
With GIN_BACKEND=cuda, the tests run on GPU 0. Processes that share a GPU need MPS.
"""

import multiprocessing
import os
import signal
import socket
import time
import traceback

DEVICE = "cuda:0" if os.environ.get("GIN_BACKEND") == "cuda" else "cpu"
# What `run` returns for a rank whose process ended without a result.
DIED = "died"

_context = multiprocessing.get_context("forkserver")
# Importing the compiler may start CUDA, after which a process cannot fork.
_compiler = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"] if DEVICE == "cpu" else []
_context.set_forkserver_preload(["numpy", "pytest", "torch", "torch.distributed", *_compiler])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(variables, body, args, results):
    os.environ.update(variables)
    # A shell makes its background jobs ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    import torch

    torch.set_num_threads(1)
    try:
        results.send((True, body(*args)))
    except BaseException:  # noqa: BLE001
        results.send((False, traceback.format_exc()))
        return
    # multiprocessing skips `atexit`, which would do this.
    import gin_rt

    gin_rt._close_all()


def run(world_size, body, *args, env=None, may_die=(), timeout=240):
    """Returns each rank's `body(*args)`, which must be a module's function. It fails if any rank does."""
    common = {
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        **(env or {}),
    }
    ranks = []
    for rank in range(world_size):
        variables = {**common, "RANK": str(rank), "LOCAL_RANK": str(rank)}
        receiver, sender = _context.Pipe(duplex=False)
        process = _context.Process(target=_rank_main, args=(variables, body, args, sender))
        process.start()
        sender.close()
        ranks.append((process, receiver))

    deadline = time.monotonic() + timeout
    values = []
    failures = []
    for rank, (_, receiver) in enumerate(ranks):
        try:
            is_ready = receiver.poll(max(0, deadline - time.monotonic()))
            succeeded, value = receiver.recv() if is_ready else (False, "it has not ended")
        except EOFError:
            succeeded, value = rank in may_die, DIED
        values.append(value)
        if not succeeded:
            failures.append(f"rank {rank}: {value}")
    for rank, (process, _) in enumerate(ranks):
        process.join(0 if failures else max(0, deadline - time.monotonic()))
        if not failures and rank not in may_die and process.exitcode != 0:
            failures.append(f"rank {rank} exited with {process.exitcode}")
        process.kill()
    assert not failures, "\n".join(failures)
    return values
