"""Connecting, closing, failures and Ctrl-C."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import DEVICE, DIED, free_port, run

import gin_rt


def from_a_subgroup():
    dist.init_process_group("gloo")
    group = dist.new_group([0, 2])
    ranks = None
    if dist.get_rank() != 1:
        with gin_rt.Communicator(group, device=DEVICE) as comm:
            ranks = (comm.rank, comm.host_allgather(b"from %d" % dist.get_rank()))
    dist.barrier()
    return ranks


def test_a_process_group_gives_its_ranks():
    messages = [b"from 0", b"from 2"]
    assert run(3, from_a_subgroup) == [(0, messages), None, (1, messages)]


def test_with_no_launcher_it_says_what_is_missing():
    with pytest.raises(gin_rt.InvalidInputError, match="needs a launcher"):
        gin_rt.Communicator(device="cpu")


def test_an_allgathers_own_exception_comes_through():
    with pytest.raises(ZeroDivisionError):
        gin_rt.Communicator.from_allgather(0, 1, lambda _: 1 / 0, device="cpu")
    with pytest.raises(ValueError, match="list of the 2 ranks' bytes"):
        gin_rt.Communicator.from_allgather(0, 2, lambda mine: [mine], device="cpu")


def survive_a_death(path):
    comm = gin_rt.Communicator(device=DEVICE, transport=path)
    comm.host_barrier()
    if comm.rank == 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(gin_rt.PeerFailedError, match="rank 1") as caught:
        comm.wait(1, 0)
        comm.synchronize()
    assert pickle.loads(pickle.dumps(caught.value)).culprit == 1
    assert comm.failed_ranks() == [1]
    smaller = comm.shrink()
    data = smaller.empty(2)
    data[0] = 10 + comm.rank
    smaller.put(1 - smaller.rank, data[1:], data[:1], signal=0)
    smaller.wait(None, 0)
    smaller.synchronize()
    smaller.host_barrier()
    return smaller.former_ranks, data.tolist()


@pytest.mark.parametrize("path", ["direct", "tcp"])
def test_a_dead_rank_is_named_and_the_others_shrink(path):
    assert run(3, survive_a_death, path, may_die=[1]) == [([0, 2], [10, 12]), DIED, ([0, 2], [12, 10])]


def time_out():
    comm = gin_rt.Communicator(device=DEVICE, timeout=1)
    with pytest.raises(TimeoutError, match="signal 3"):
        comm.wait(0, 3)
        if DEVICE != "cpu":
            torch.cuda.synchronize()
            comm.signal(0, 4)  # The next call reports the error.
    comm.signal(0, 3)
    comm.wait(0, 3)
    comm.synchronize()


def test_a_timeout_is_raised_once_and_the_communicator_lives_on():
    run(1, time_out, env={"GIN_TIMEOUT": ""})


def interrupt(call):
    if call == "connect" and os.environ["RANK"] == "1":
        return
    comm = None if call == "connect" else gin_rt.Communicator(device=DEVICE, timeout="10min")
    if comm and comm.rank == 1:
        with pytest.raises(gin_rt.PeerFailedError, match="rank 0"):
            comm.wait(0, 0)
            comm.synchronize()
        return
    # The timer's thread can only run if the wait has released the GIL.
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        if call == "connect":
            gin_rt.Communicator(device=DEVICE, timeout="10min")
        elif call == "empty":
            comm.empty(1)
        else:
            comm.wait(1, 0)
            comm.synchronize()


@pytest.mark.parametrize("call", ["connect", "empty", "wait"])
def test_ctrl_c_ends_a_wait_and_the_peers_hear_of_it(call):
    run(2, interrupt, call, timeout=120)


def handle_a_signal():
    comm = gin_rt.Communicator(device=DEVICE)
    handled = threading.Event()

    def handler(*_):
        with pytest.raises(gin_rt.InvalidInputError, match="signal handler"):
            comm.signal(0, 0)
        handled.set()

    def end_the_wait():
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGUSR1)
        handled.wait()
        with torch.cuda.stream(side):
            comm.signal(0, 0)

    side = None if DEVICE == "cpu" else torch.cuda.Stream()
    signal.signal(signal.SIGUSR1, handler)
    threading.Thread(target=end_the_wait).start()
    comm.wait(0, 0)
    comm.synchronize()
    assert handled.is_set()


def test_a_handler_that_does_not_raise_leaves_the_wait_alone():
    run(1, handle_a_signal)


def fork():
    comm = gin_rt.Communicator(device="cpu")
    data = comm.empty(1)
    if os.fork() == 0:
        try:
            comm.signal(0, 0)
        except gin_rt.InvalidInputError:
            del data, comm
            gin_rt._close_all()
            os._exit(0)
        os._exit(1)
    assert os.wait()[1] == 0
    comm.signal(1 - comm.rank, 0)
    comm.wait(None, 0)
    comm.close()
    with pytest.raises(ValueError, match="has been closed"):
        comm.signal(0, 0)


def test_a_forked_child_leaves_the_communicator_alone():
    run(2, fork)


def wait_beside_a_thread_that_keeps_the_gil(pipe):
    comm = gin_rt.Communicator(device="cpu", timeout=30)
    comm.prepare_send_recv()
    short = torch.zeros(1)
    long = torch.full((4 << 20,), comm.rank)
    if comm.rank == 1:
        with open(pipe, "w") as writer:
            comm.recv(short, 0)
            comm.signal(0, 0)
            time.sleep(0.3)
            comm.send(long, 0)
            writer.write("x")
        return
    reader = os.open(pipe, os.O_RDONLY)
    thread = threading.Thread(target=comm.send_recv, args=([(short, 1)], [(long, 1)]))
    thread.start()
    comm.wait(1, 0)
    # The thread's call is under way. This blocks with the GIL held, until the peer's send has ended.
    ctypes.PyDLL(None).read(reader, ctypes.create_string_buffer(1), 1)
    thread.join()
    assert torch.all(long == 1)


def test_another_threads_call_goes_on_without_the_gil(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    run(2, wait_beside_a_thread_that_keeps_the_gil, tmp_path / "pipe")


EXIT = """
import sys, threading, time, gin_rt
comm = gin_rt.Communicator(device="cpu")
kept = comm.empty(1, dtype="int8")
comm.host_barrier()
if comm.rank == 0:
    {last}
else:
    try:
        comm.wait(0, 0)
    except gin_rt.PeerFailedError:
        print(comm.failed_ranks())
"""
IN_A_DAEMON = "threading.Thread(target=comm.{}, args={}, daemon=True).start(); time.sleep(0.2)"


@pytest.mark.parametrize(
    ("last", "status", "failed"),
    [
        ("pass", 0, "[]"),
        ("1 / 0", 1, "[0]"),
        ("with comm: sys.exit()", 0, "[]"),
        ("with comm: sys.exit(0)", 0, "[]"),
        ("with comm: sys.exit(3)", 3, "[0]"),
        (IN_A_DAEMON.format("wait", (0, 0)), 0, "[]"),
        (IN_A_DAEMON.format("host_barrier", ()), 0, "[]"),
    ],
)
def test_only_an_exit_with_an_error_is_a_failure(last, status, failed):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = []
    for rank in "01":
        command = [sys.executable, "-c", EXIT.format(last=last)]
        env = {**os.environ, **job, "RANK": rank}
        processes.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
    assert [process.communicate(timeout=60)[0].strip() for process in processes] == ["", failed]
    assert [process.returncode for process in processes] == [status, 0]


def close_under_another_threads_wait():
    comm = gin_rt.Communicator(device="cpu", timeout="10min")
    if comm.rank == 0:
        threading.Timer(0.5, comm.close).start()
    with pytest.raises(gin_rt.PeerFailedError if comm.rank else gin_rt.AbortedError):
        comm.wait(0, 0)
    assert comm.rank == 0 or comm.failed_ranks() == []


def test_closing_ends_the_waits_of_other_threads():
    run(2, close_under_another_threads_wait, timeout=60)


def keep_a_graph(closes):
    comm = gin_rt.Communicator(device=DEVICE)
    if comm.rank == 1:
        comm.wait(0, 0, count=2)
        with pytest.raises(gin_rt.PeerFailedError):
            comm.wait(0, 1)
            comm.synchronize()
        assert comm.failed_ranks() == []
        return
    keep_a_graph.graph = graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.signal(1, 0)
    graph.replay()
    if closes:
        graph.replay()
        comm.close()
    else:
        # A communicator that has only been dropped goes on serving its graphs.
        del comm
        graph.replay()
        torch.cuda.synchronize()


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("closes", [False, True])
def test_a_graph_that_outlives_its_communicator_makes_the_exit_no_death(closes):
    run(2, keep_a_graph, closes)


def drop_a_tensor_in_use():
    comm = gin_rt.Communicator(device=DEVICE)
    comm.all_reduce(torch.ones(1, device=DEVICE))
    ones = torch.ones(1 << 20, device=DEVICE)
    gathered = torch.zeros(1, 1 << 20, device=DEVICE)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        comm.all_gather(gathered, ones)
    del ones
    torch.full((1 << 20,), 7.0, device=DEVICE)
    comm.synchronize()
    assert torch.all(gathered == 1)

    # On its own stream the memory is reused at once, in a graph too.
    before = torch.cuda.memory_reserved()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for _ in range(30):
            comm.all_reduce(torch.ones(16 << 20, device=DEVICE))
    assert torch.cuda.memory_reserved() - before <= 2 * (64 << 20)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_a_dropped_tensor_lasts_as_long_as_its_work_and_no_longer():
    run(1, drop_a_tensor_in_use)
