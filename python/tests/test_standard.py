"""The standard collectives, and send and receive, as methods of a communicator."""

import functools

import numpy as np
import pytest
import torch
from ranks import DEVICE, run

import gin_rt

RANKS = 3
OPERATORS = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


def values(rank, count, dtype=torch.float32):
    """Small whole numbers, so that results are exact in every type."""
    return ((torch.arange(count) * 7 + rank * 3) % 5).to(DEVICE, dtype)


def combined(op, count, dtype=torch.float32):
    return functools.reduce(OPERATORS[op], [values(rank, count, dtype) for rank in range(RANKS)])


def every_call(path):
    comm = gin_rt.Communicator(device=DEVICE, transport=path)
    rank = comm.rank
    for dtype in [torch.float32, torch.bfloat16, torch.int16, torch.uint8, torch.complex64]:
        for count in [0, 1, 1001, 100_003]:
            whole = RANKS * count
            own = slice(rank * count, (rank + 1) * count)
            pieces = torch.cat([values(source, count, dtype) for source in range(RANKS)])
            # This view is aligned only to its elements.
            x = values(0, 1 + count, dtype)[1:].copy_(values(rank, count, dtype))
            assert torch.equal(comm.all_gather(x.new_empty(whole), x), pieces)
            gathered = comm.gather(x.new_empty(whole) if rank == 1 else None, x, 1)
            assert torch.equal(gathered, pieces) if rank == 1 else gathered is None
            assert torch.equal(comm.scatter(torch.empty_like(x), pieces if rank == 2 else None, 2), x)
            assert torch.equal(comm.broadcast(x.clone(), 2), values(2, count, dtype))
            assert torch.equal(comm.reduce(x.clone(), 1), combined("sum", count, dtype) if rank == 1 else x)
            assert torch.equal(comm.all_reduce(x, out=torch.empty_like(x)), combined("sum", count, dtype))
            assert comm.all_reduce(x) is x
            assert torch.equal(x, combined("sum", count, dtype))

            y = values(rank, whole, dtype)
            assert torch.equal(comm.reduce_scatter(x, y), combined("sum", whole, dtype)[own])
            expected = torch.cat([values(source, whole, dtype)[own] for source in range(RANKS)])
            assert torch.equal(comm.all_to_all(torch.empty_like(y), y), expected)
            comm.all_gather(y, y[own])
            assert torch.equal(
                y, torch.cat([values(r, whole, dtype).view(RANKS, -1)[r] for r in range(RANKS)])
            )

    for op in OPERATORS:
        assert torch.equal(comm.all_reduce(values(rank, 99, torch.int32), op), combined(op, 99, torch.int32))
    torch.testing.assert_close(comm.all_reduce(values(rank, 99), "avg"), combined("sum", 99) / RANKS)
    assert torch.equal(comm.all_reduce(values(rank, 99), scale=0.25), combined("sum", 99) / 4)

    # Rank `a` sends `a + 2 * b` rows to rank `b`, filled with `10 * a + b`.
    def rows(a, b):
        return torch.full((a + 2 * b, 5), 10 * a + b, device=DEVICE)

    sent = [rows(rank, peer) for peer in range(RANKS)]
    expected = [rows(peer, rank) for peer in range(RANKS)]
    out = torch.empty_like(torch.cat(expected))
    comm.all_to_all(out, torch.cat(sent), [len(it) for it in expected], [len(it) for it in sent])
    assert torch.equal(out, torch.cat(expected))
    counts = torch.tensor([it.numel() for it in sent], device=DEVICE)
    out_counts = torch.empty_like(counts)
    assert torch.equal(
        comm.all_to_all_v(out.zero_(), out_counts, torch.cat(sent), counts), torch.cat(expected)
    )
    assert out_counts.tolist() == [it.numel() for it in expected]

    symmetric = comm.empty(300_000).copy_(values(rank, 300_000))
    assert torch.equal(comm.all_reduce(symmetric[64:]), combined("sum", 300_000)[64:])
    assert torch.equal(symmetric[:64], values(rank, 64))

    after = (rank + 1) % RANKS
    before = (rank - 1) % RANKS
    with pytest.raises(gin_rt.InvalidInputError, match="prepare_send_recv"):
        comm.send(out, after)
    comm.prepare_send_recv()
    for count in [0, 5, 1_000_003]:
        inbox, own = torch.empty(2, count, device=DEVICE)
        sends = [(values(rank, count), after), (values(7, count), rank, 9)]
        comm.send_recv(sends, [(inbox, before), (own, rank, 9)])
        assert torch.equal(inbox, values(before, count))
        assert torch.equal(own, values(7, count))
        if rank == 0:
            comm.send(values(8, count), 2, tag=4)
        elif rank == 2:
            assert torch.equal(comm.recv(inbox, 0, tag=4), values(8, count))
    comm.barrier()
    comm.synchronize()


@pytest.mark.parametrize("path", ["direct", "tcp"])
def test_every_call_matches_torch(path):
    run(RANKS, every_call, path)


def with_numpy():
    comm = gin_rt.Communicator(device="cpu")
    x = np.arange(6.0).reshape(2, 3) + comm.rank
    assert comm.all_reduce(x, "max").tolist() == [[1, 2, 3], [4, 5, 6]]
    constant = np.array([comm.rank], dtype=np.uint16)
    constant.flags.writeable = False
    assert comm.all_gather(np.empty(2, np.uint16), constant).tolist() == [0, 1]
    if comm.rank == 0:
        comm.send(constant + 5, 1)
    else:
        assert comm.recv(np.empty(1, np.uint16), 0).tolist() == [5]
    comm.barrier()


def test_numpy_arrays_work_and_two_ranks_can_send_unprepared():
    run(2, with_numpy)


def with_bad_arguments():
    comm = gin_rt.Communicator(device=DEVICE)
    x = torch.ones(4, 3, device=DEVICE)
    for error, text, call in [
        (ValueError, "`op` must be", lambda: comm.all_reduce(x, "mean")),
        (ValueError, "`scale` goes only", lambda: comm.all_reduce(x, "max", scale=2)),
        (ValueError, "contiguous", lambda: comm.all_reduce(x.T)),
        (ValueError, "has 3 elements", lambda: comm.all_reduce(x, out=x[0].clone())),
        (TypeError, "cannot be reduced by Max", lambda: comm.all_reduce(x.cfloat(), "max")),
        (ValueError, "f32", lambda: comm.all_reduce(x, "xor")),
        (ValueError, "no rank 2", lambda: comm.broadcast(x, 2)),
        (ValueError, "for each of 2 ranks", lambda: comm.all_gather(x.clone(), x)),
        (TypeError, "must be float64", lambda: comm.all_gather(x.repeat(2, 1).double(), x)),
        (ValueError, "do not divide", lambda: comm.all_to_all(x[0].clone(), x[0])),
        (ValueError, "cannot be split", lambda: comm.all_to_all(x.clone(), x, [2, 2], [5, -1])),
        (ValueError, "overlap", lambda: comm.all_reduce(x[:2], out=x[1:3])),
        (ValueError, "must come once", comm.prepare_collectives),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert comm.all_reduce(x).tolist() == [[2] * 3] * 4
    with pytest.raises(gin_rt.MismatchError, match="rank 1 called"):
        comm.all_reduce(x, ["sum", "max"][comm.rank])
        comm.synchronize()


def test_bad_arguments_are_refused_and_calls_that_disagree_fail():
    run(2, with_bad_arguments)
