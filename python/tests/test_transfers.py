"""Symmetric tensors, and puts, gets, signals and waits on them."""

import gc
import weakref

import numpy as np
import pytest
import torch
from ranks import DEVICE, run

import gin_rt

PATHS = ["direct", "shm", "tcp"]


def pattern(rank, *shape, dtype=torch.float32):
    values = torch.arange(int(np.prod(shape))) % 97 + rank
    return values.reshape(shape).to(DEVICE, dtype)


def ring(path):
    comm = gin_rt.Communicator(device=DEVICE, transport=path)
    assert comm.paths == [path] * 3
    after = (comm.rank + 1) % 3
    before = (comm.rank - 1) % 3
    for dtype in [torch.uint8, torch.bfloat16, torch.int64, torch.complex64]:
        for columns in [1, 3, 70_001]:
            src = comm.empty(4, columns, dtype=dtype)
            dst = comm.empty((4, columns), dtype=dtype)
            assert (dst.shape, dst.dtype, str(dst.device)) == ((4, columns), dtype, DEVICE)
            src.copy_(pattern(comm.rank, 4, columns, dtype=dtype))
            comm.put(after, dst[1], src[3], signal=0)
            comm.wait(before, 0)
            comm.get(before, dst[2:], src[:2])
            expected = pattern(before, 4, columns, dtype=dtype)[[0, 3, 0, 1]]
            expected[0] = 0
            assert torch.equal(dst, expected)
            comm.synchronize()
    comm.host_barrier()


@pytest.mark.parametrize("path", PATHS)
def test_views_of_symmetric_tensors_go_round_a_ring(path):
    run(3, ring, path)


def registered(path):
    comm = gin_rt.Communicator(device=DEVICE, transport=path)
    peer = 1 - comm.rank
    # The ranks' tensors differ in their length, and in where they start within 16 bytes.
    whole = pattern(comm.rank, 100 + 50 * comm.rank, dtype=torch.int16)
    view = comm.register(whole[1 + 2 * comm.rank : -1])
    if comm.rank == 0:
        comm.put(peer, [view[:5], view], [view[10:15], view[:2]], offset=[0, 140], signal=7)
    else:
        comm.wait(None, 7)
        expected = pattern(1, 150, dtype=torch.int16)
        expected[3:8] = pattern(0, 100)[11:16]
        expected[143:145] = pattern(0, 100)[1:3]
        assert torch.equal(whole, expected)
        with pytest.raises(ValueError, match="outside rank 0's `dst`, which has 98"):
            comm.put(peer, view, view)
    comm.deregister(view)
    with pytest.raises(ValueError, match="not symmetric"):
        comm.put(peer, view[:1], view[:1])

    storage = weakref.ref(whole.untyped_storage())
    comm.register(whole)
    address = whole.view(-1)
    del whole, view
    comm.deregister(address)
    del address
    assert storage() is None
    comm.host_barrier()


@pytest.mark.parametrize("path", ["direct", "tcp"])
def test_existing_tensors_are_registered_at_any_offset_and_given_back(path):
    run(2, registered, path)


def different_dtypes():
    comm = gin_rt.Communicator(device=DEVICE)
    dtype = [torch.float32, torch.int32][comm.rank]
    tensor = torch.zeros(4, dtype=dtype, device=DEVICE)
    for call in [lambda: comm.empty(4, dtype=dtype), lambda: comm.register(tensor)]:
        with pytest.raises(gin_rt.MismatchError, match="dtype.*float32.*int32"):
            call()
    # The ranks may still differ in how they make it.
    mixed = comm.empty(3, dtype=torch.int32) if comm.rank == 0 else comm.register(tensor[1:])
    if comm.rank == 0:
        comm.put(1, mixed, mixed.fill_(7), signal=0)
    else:
        comm.wait(0, 0)
        assert tensor.tolist() == [0, 7, 7, 7]
    comm.synchronize()
    comm.host_barrier()


def test_ranks_must_agree_on_a_symmetric_tensors_dtype():
    run(2, different_dtypes)


def gather_by_puts(dtype, device):
    comm = gin_rt.Communicator(device=device)
    table = comm.empty(0 if comm.rank else 3, dtype=dtype)
    mine = comm.empty(2, dtype=dtype)
    mine += 5
    if comm.rank == 1:
        # An empty slice does not say where it starts.
        with pytest.raises(ValueError, match="`dst` is an empty slice"):
            comm.put(0, mine[1:1], mine[:1], offset=0)
        comm.put(0, table, mine, offset=1, signal=0)
    else:
        comm.wait(1, 0)
        assert table.tolist() == [0, 5, 5]
    comm.synchronize()
    comm.host_barrier()


@pytest.mark.parametrize(("dtype", "device"), [(torch.int32, DEVICE), (np.int32, "cpu")])
def test_a_rank_whose_own_copy_is_empty_reaches_a_peers(dtype, device):
    run(2, gather_by_puts, dtype, device)


def peer_views():
    comm = gin_rt.Communicator(device=DEVICE)
    peer = 1 - comm.rank
    mine = comm.empty(3, 4)
    column = comm.peer_view(mine[:, 1], peer)
    column.fill_(10 + comm.rank)
    comm.signal(peer, 0, amount=2)
    comm.wait(peer, 0, count=2)
    expected = torch.zeros(3, 4, device=DEVICE)
    expected[:, 1] = 10 + peer
    assert torch.equal(mine, expected)

    short = comm.empty(1 + comm.rank)
    if comm.rank == 1:
        with pytest.raises(ValueError, match="past the end of rank 0's"):
            comm.peer_view(short, peer)
    comm.host_barrier()
    comm.close()
    del mine
    assert column.tolist() == [10 + comm.rank] * 3

    with gin_rt.Communicator(device=DEVICE, transport="tcp") as far:
        assert far.peer_view(far.empty(1), peer) is None
        far.host_barrier()


def test_a_peers_view_is_its_memory_and_outlives_the_communicator():
    run(2, peer_views)


def arrays():
    comm = gin_rt.Communicator(device="cpu")
    peer = 1 - comm.rank
    inbox = comm.empty(2, 3, dtype=np.int32)
    outbox = comm.register(np.full(7, comm.rank + 5, np.int32)[1:])
    assert isinstance(inbox, np.ndarray)
    comm.put(peer, inbox, outbox, signal=1)
    comm.wait(peer, 1)
    assert inbox.tolist() == [[peer + 5] * 3] * 2
    assert isinstance(comm.peer_view(inbox, peer), np.ndarray)
    inbox.flags.writeable = False
    with pytest.raises(ValueError, match="`dst` is read-only"):
        comm.get(peer, inbox, outbox)
    comm.host_barrier()


def test_numpy_arrays_work_as_tensors_do():
    run(2, arrays)


def bad_arguments():
    comm = gin_rt.Communicator(device=DEVICE)
    data = comm.empty(4, 4)
    complex_data = comm.empty(4, dtype=torch.complex64)
    freed = torch.ones(1 << 16, device=DEVICE)[5000:]
    freed.untyped_storage().resize_(0)
    misaligned = np.frombuffer(bytearray(64), np.complex128, count=2, offset=1)
    for error, text, call in [
        (TypeError, "`src` must be a torch tensor or a NumPy array, not str", lambda: comm.put(0, data, "x")),
        (TypeError, "`src` must be float32, not int32", lambda: comm.put(0, data, data.view(torch.int32))),
        (TypeError, "`src` cannot be used", lambda: comm.put(0, data, data.to_sparse())),
        (TypeError, "`src` cannot be used", lambda: comm.put(0, data, torch.empty(16, device="meta"))),
        (ValueError, r"`dst` must be contiguous.*\[1, 4\]", lambda: comm.put(0, data.T, data)),
        (ValueError, "`dst` has 16 elements, but `src` has 4", lambda: comm.put(0, data, data[0])),
        (ValueError, "`src` is not symmetric", lambda: comm.put(0, data, data.clone())),
        (ValueError, "lazy conjugate", lambda: comm.put(0, complex_data, complex_data.conj())),
        (ValueError, "`dst` and `src` overlap", lambda: comm.put(0, data[1:], data[:-1])),
        (ValueError, "`dst` and `src` overlap", lambda: comm.get(0, data[:2], data[:1], offset=7)),
        (ValueError, "`count` must be below", lambda: comm.wait(0, 0, count=2**63 + 1)),
        (ValueError, "not aligned", lambda: comm.register(misaligned)),
        (ValueError, "no memory of its own", lambda: comm.all_reduce(freed)),
        (ValueError, "`tensor` is not symmetric", lambda: comm.peer_view(data.clone(), 0)),
        (ValueError, "no rank 1 among 1", lambda: comm.get(1, data, data)),
        (ValueError, "no signal 1024", lambda: comm.signal(0, 1024)),
        (ValueError, "outside rank 0's", lambda: comm.put(0, data, data, offset=2**63)),
        (ValueError, "lists of the same length", lambda: comm.put(0, [data], [data, data])),
        (ValueError, "symmetric already", lambda: comm.register(data[1:])),
        (ValueError, "not been registered", lambda: comm.deregister(data)),
        (ValueError, "cannot have the shape", lambda: comm.empty(-1)),
        (ValueError, "larger than any memory", lambda: comm.empty(2**40, 2**40)),
        (ValueError, "limit of 1 TiB", lambda: comm.empty(2**41)),
        (ValueError, "`device` must be", lambda: gin_rt.Communicator(device="tpu")),
        (ValueError, "ring_depth", lambda: gin_rt.Communicator(ring_depth=3)),
        (TypeError, "must be a process group", lambda: gin_rt.Communicator(3)),
    ]:
        with pytest.raises(error, match=text):
            call()
    if DEVICE != "cpu":
        with pytest.raises(ValueError, match="`src` is on cpu, but the communicator is on cuda:0"):
            comm.put(0, data, data.cpu())
    assert comm.empty(0, 3).shape == (0, 3)
    data[0] = 1
    comm.put(0, data[1], data[0])
    assert data.sum().item() == 8


def test_a_bad_argument_is_named_and_harms_nothing():
    run(1, bad_arguments)


def resident_bytes():
    if DEVICE != "cpu":
        free, total = torch.cuda.mem_get_info()
        return total - free
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * 4096


def allocate_and_drop():
    comm = gin_rt.Communicator(device=DEVICE)
    comm.empty(1).fill_(1)
    before = resident_bytes()
    for _ in range(20):
        # On a GPU, the kernel is still queued when its tensor is dropped.
        comm.empty(32 << 20, dtype=torch.uint8).fill_(1)
        gc.collect(0)
    assert resident_bytes() - before <= 5 * (32 << 20)
    comm.synchronize()


def test_dropped_symmetric_tensors_are_freed():
    run(1, allocate_and_drop)


def graph_on_a_side_stream():
    comm = gin_rt.Communicator(device=DEVICE)
    peer = 1 - comm.rank
    counter = comm.empty(1)
    inbox = comm.empty(1)
    total = torch.zeros(1, device=DEVICE)

    def step():
        counter.add_(1 + comm.rank)
        comm.put(peer, inbox, counter, signal=0)
        comm.wait(peer, 0)
        total.add_(inbox)
        comm.signal(peer, 1)
        comm.wait(peer, 1)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        step()
    side.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for _ in range(9):
        graph.replay()
    comm.synchronize()
    assert total.item() == 55 * (1 + peer)
    comm.host_barrier()


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_calls_follow_the_current_stream_and_go_into_its_graph():
    run(2, graph_on_a_side_stream)
