"""The `torch.distributed` backend: each call against what torch computes from all ranks' inputs."""

import _thread
import atexit
import concurrent.futures
import datetime
import functools
import os
import queue
import signal
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import DEVICE, DIED, run

import gin_rt
import gin_rt.torch
from gin_rt._link import _on_kernel_error

RANKS = 3
IS_CUDA = DEVICE != "cpu"
needs_gpu = pytest.mark.skipif(not IS_CUDA, reason="it needs GIN_BACKEND=cuda")


def join(backend="gin", **options):
    warnings.filterwarnings("ignore", category=FutureWarning)
    dist.init_process_group(backend, **{"timeout": datetime.timedelta(seconds=100), **options})
    return dist.get_rank()


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that results are exact in every type."""
    numbers = (torch.arange(torch.Size(shape).numel()) * 7 + rank * 3) % 5
    return numbers.view(shape).to(dtype).to(DEVICE)


def of_all(*shape, dtype=torch.float32):
    return [values(rank, *shape, dtype=dtype) for rank in range(dist.get_world_size())]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def strided(tensor):
    """The same values, with gaps between them."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def check_collectives(rank, is_async, layout):
    def call(function, *args, **options):
        work = function(*args, **options, async_op=is_async)
        if is_async:
            assert work.wait()
        else:
            assert work is None

    def mine(*shape):
        return layout(values(rank, *shape))

    def blank(*shape):
        return layout(torch.full(shape, -1.0, device=DEVICE))

    call(dist.all_reduce, x := mine(4, 5))
    assert_equal(x, sum(of_all(4, 5)))
    call(dist.reduce, x := mine(4, 5), 1)
    assert_equal(x, sum(of_all(4, 5)) if rank == 1 else mine(4, 5))
    call(dist.broadcast, x := mine(4, 5), 2)
    assert_equal(x, values(2, 4, 5))
    call(dist.all_reduce_coalesced, several := [mine(2), mine(3, 3)])
    assert_equal(several, [sum(of_all(2)), sum(of_all(3, 3))])

    call(dist.all_gather, several := [blank(2, 3) for _ in range(RANKS)], mine(2, 3))
    assert_equal(several, of_all(2, 3))
    call(dist.all_gather, several := [blank(peer, 3) for peer in range(RANKS)], mine(rank, 3))
    assert_equal(several, [values(peer, peer, 3) for peer in range(RANKS)])
    call(dist.all_gather_into_tensor, x := blank(RANKS * 2, 3), mine(2, 3))
    assert_equal(x, torch.cat(of_all(2, 3)))
    call(dist.all_gather_coalesced, lists := [[blank(2), blank(4)] for _ in range(RANKS)], [mine(2), mine(4)])
    assert_equal(lists, [[values(peer, 2), values(peer, 4)] for peer in range(RANKS)])

    call(dist.reduce_scatter, x := blank(4), list(mine(RANKS, 4)))
    assert_equal(x, sum(of_all(RANKS, 4))[rank])
    call(dist.reduce_scatter, x := blank(rank + 1), list(mine(6).split([1, 2, 3])))
    assert_equal(x, sum(of_all(6)).split([1, 2, 3])[rank])
    call(dist.reduce_scatter_tensor, x := blank(2, 4), mine(RANKS * 2, 4))
    assert_equal(x, sum(of_all(RANKS, 2, 4))[rank])

    several = [blank(2, 3) for _ in range(RANKS)] if rank == 1 else None
    call(dist.gather, mine(2, 3), several, 1)
    assert_equal(several, of_all(2, 3) if rank == 1 else None)
    call(dist.scatter, x := blank(2, 3), [layout(it) for it in of_all(2, 3)] if rank == 2 else None, 2)
    assert_equal(x, values(rank, 2, 3))

    call(dist.all_to_all_single, x := blank(RANKS, 4), mine(RANKS, 4))
    assert_equal(x, torch.stack(of_all(RANKS, 4))[:, rank])
    sent = [layout(values(4 * rank + peer, rank + 2 * peer, 3)) for peer in range(RANKS)]
    expected = [values(4 * peer + rank, peer + 2 * rank, 3) for peer in range(RANKS)]
    splits = [len(it) for it in expected]
    call(
        dist.all_to_all_single, x := blank(sum(splits), 3), torch.cat(sent), splits, [len(it) for it in sent]
    )
    assert_equal(x, torch.cat(expected))
    call(dist.all_to_all, several := [blank(count, 3) for count in splits], sent)
    assert_equal(several, expected)
    call(dist.barrier)

    with dist._coalescing_manager(device=torch.device(DEVICE), async_ops=is_async) as manager:
        dist.all_gather_into_tensor(x := blank(RANKS * 2), mine(2))
        dist.all_gather_into_tensor(y := blank(RANKS * 5), mine(5))
    manager.wait()
    assert_equal([x, y], [torch.cat(of_all(2)), torch.cat(of_all(5))])


def check_types_and_operators(rank):
    ops = dist.ReduceOp
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    for op, function, dtypes in [
        (ops.SUM, torch.add, [*floats, *integers, torch.bool, torch.complex64, torch.complex128]),
        (ops.PRODUCT, torch.mul, [*floats, *integers, torch.bool]),
        (ops.MIN, torch.minimum, [*floats, *integers, torch.bool]),
        (ops.MAX, torch.maximum, [*floats, *integers, torch.bool]),
        (ops.BAND, torch.bitwise_and, [*integers, torch.bool]),
        (ops.BOR, torch.bitwise_or, [*integers, torch.bool]),
        (ops.BXOR, torch.bitwise_xor, [*integers, torch.bool]),
    ]:
        for dtype in dtypes:
            dist.all_reduce(x := values(rank, 37, dtype=dtype), op)
            assert_equal(x, functools.reduce(function, of_all(37, dtype=dtype)))
    for dtype in [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]:
        dist.all_reduce(x := values(rank, 37, dtype=dtype))
        assert_equal(x.cpu().double(), sum(of_all(37)).cpu().to(dtype).double())
    for dtype in floats:
        total = sum(of_all(37, dtype=dtype))
        dist.all_reduce(x := values(rank, 37, dtype=dtype), ops.AVG)
        torch.testing.assert_close(x, total / RANKS)
        for factor in [0.5, torch.tensor([0.5], device=DEVICE)]:
            dist.all_reduce(x := values(rank, 37, dtype=dtype), dist._make_nccl_premul_sum(factor))
            assert_equal(x, total / 2)

    quantized = [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
    every_dtype = {it for it in vars(torch).values() if isinstance(it, torch.dtype)}
    for dtype in sorted(every_dtype - set(quantized), key=str):
        out = torch.zeros(RANKS * 32, dtype=torch.uint8, device=DEVICE)
        expected = [values(peer, 32, dtype=torch.uint8) % 2 for peer in range(RANKS)]
        dist.group.WORLD._allgather_base(out.view(dtype), expected[rank].view(dtype)).wait()
        assert_equal(out, torch.cat(expected))

    parameter = torch.nn.Parameter(strided(values(rank, 3)))
    dist.all_reduce(parameter)
    assert_equal(parameter.data, sum(of_all(3)))
    with torch.inference_mode():
        dist.all_reduce(x := strided(values(rank, 3)), async_op=True).wait()
    assert_equal(x, sum(of_all(3)))
    x = (1j * values(rank, 3)).conj()
    dist.group.WORLD.allreduce(x).wait()
    assert_equal(x.resolve_conj(), -1j * sum(of_all(3)))


def check_messages(rank):
    after = (rank + 1) % RANKS
    before = (rank - 1) % RANKS
    for count in [1, 3_000_000]:
        if rank == 0:
            dist.send(strided(values(7, count)), 2, tag=3)
        elif rank == 2:
            dist.recv(x := strided(values(0, count)), 0, tag=3)
            assert_equal(x, values(7, count))
        inbox, own = torch.zeros(2, count, device=DEVICE)
        batch = [
            dist.P2POp(dist.irecv, inbox, before),
            dist.P2POp(dist.irecv, own, rank),
            dist.P2POp(dist.isend, values(rank, count), after),
            dist.P2POp(dist.isend, values(9, count), rank),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert_equal([inbox, own], [values(before, count), values(9, count)])

    # As with gloo, messages on the CPU never wait for each other, nor for collectives.
    inboxes = torch.zeros(2, 1_000_000)
    works = [dist.irecv(inboxes[0], before), dist.irecv(inboxes[1], after)]
    assert not works[0].is_completed()
    with pytest.raises(gin_rt.DeadlineError):
        works[0].wait(datetime.timedelta(milliseconds=1))
    dist.barrier()
    works += [dist.isend(torch.full_like(inboxes[0], rank), peer) for peer in [after, before]]
    for work in works:
        work.wait()
    assert inboxes.unique(dim=1).flatten().tolist() == [before, after]


def check_objects_and_futures(rank):
    dist.all_gather_object(objects := [None] * RANKS, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * peer} for peer in range(RANKS)]
    dist.broadcast_object_list(objects := [rank, str(rank)], 1)
    assert objects == [1, "1"]
    dist.gather_object(rank, objects := [None] * RANKS if rank == 0 else None, 0)
    assert objects == ([0, 1, 2] if rank == 0 else None)
    dist.scatter_object_list(objects := [None], ["a", "bb", "ccc"], 0)
    assert objects == [["a", "bb", "ccc"][rank]]

    def again(future):
        return dist.all_reduce(future.value()[0] + 1, async_op=True).get_future().wait()[0]

    work = dist.all_reduce(x := values(rank, 1000), async_op=True)
    assert_equal(work.get_future().then(again).wait(), RANKS * (sum(of_all(1000)) + 1))
    while not work.is_completed():
        pass
    assert work.is_success() and work.result()[0] is x

    # Nothing but the call itself keeps its input alive.
    out = torch.empty(RANKS * 100_000, device=DEVICE)
    dist.all_gather_into_tensor(out, values(rank, 100_000), async_op=True)
    torch.zeros(100_000, device=DEVICE)
    dist.barrier()
    assert_equal(out, torch.cat(of_all(100_000)))

    symmetric = gin_rt.torch.communicator(DEVICE).empty(100_000).copy_(values(rank, 100_000))
    dist.all_reduce(symmetric)
    assert_equal(symmetric, sum(of_all(100_000)))


def check_functional_collectives(rank):
    import torch.distributed._functional_collectives as functional

    world = dist.group.WORLD
    x = values(rank, RANKS, 4)
    assert_equal(functional.all_gather_tensor(x, 0, world) + 0, torch.cat(of_all(RANKS, 4)))
    assert_equal(functional.reduce_scatter_tensor(x, "sum", 0, world)[0] + 0, sum(of_all(RANKS, 4))[rank])
    assert_equal(
        functional.all_to_all_single(x, None, None, world) + 0, torch.stack(of_all(RANKS, 4))[:, rank]
    )
    assert_equal(functional.broadcast(x, 1, world) + 0, values(1, RANKS, 4))
    assert_equal(
        functional.all_reduce_coalesced([x, x], "max", world)[1] + 0, torch.stack(of_all(RANKS, 4)).amax(0)
    )
    pending = functional.all_reduce(x, "sum", world)
    dist.all_reduce(pending)
    assert_equal(pending + 0, RANKS * sum(of_all(RANKS, 4)))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice(x):
        y = functional.all_reduce(x, "sum", world) + 1
        dist.all_reduce(y)
        return y

    assert_equal(twice(x), RANKS * (sum(of_all(RANKS, 4)) + 1))


def check_refusals(rank):
    x = values(rank, 4)
    for error, text, call in [
        (ValueError, "any source", lambda: dist.recv(x)),
        (TypeError, "sparse", lambda: dist.all_reduce(x.to_sparse())),
        (TypeError, "cannot be reduced", lambda: dist.all_reduce(x.view(torch.float8_e8m0fnu))),
        (ValueError, "for each of 3 ranks", lambda: dist.all_gather([x], x)),
        (ValueError, "does not divide", lambda: dist.all_to_all_single(x.clone(), x)),
        (ValueError, "same batch", lambda: dist.isend(x, rank)),
        (ValueError, "meta", lambda: dist.all_reduce(x.to("meta"))),
    ]:
        with pytest.raises(error, match=text):
            call()
    dist.all_reduce(x)
    assert_equal(x, sum(of_all(4)))


def every_call(backend, options):
    rank = join(backend, **options)
    assert (dist.get_backend(), dist.group.WORLD.name()) == (backend, "gin")
    for is_async in [False, True]:
        for layout in [torch.clone, strided]:
            check_collectives(rank, is_async, layout)
    check_types_and_operators(rank)
    check_messages(rank)
    check_objects_and_futures(rank)
    check_refusals(rank)
    if backend == "gin":
        check_functional_collectives(rank)
    dist.destroy_process_group()


def test_every_call_matches_torch():
    run(RANKS, every_call, "gin", {})


def test_every_call_matches_torch_over_tcp_and_with_a_device_id():
    options = {"device_id": torch.device(DEVICE)} if IS_CUDA else {}
    run(RANKS, every_call, "cpu:gin,cuda:gin", options, env={"GIN_TRANSPORT": "tcp"})


def in_subgroups():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    rank = join(**({"device_id": torch.device(DEVICE)} if IS_CUDA else {}))
    mesh = dist.init_device_mesh(torch.device(DEVICE).type, (2, 2), mesh_dim_names=("rows", "columns"))
    whole = values(0, 4, 6)
    sharded = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert_equal(sharded.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
    assert_equal(sharded.sum().full_tensor(), whole.sum())

    odd = dist.new_group([1, 3], pg_options=gin_rt.torch.Options(sms=2))
    if rank in [1, 3]:
        dist.broadcast(x := values(rank, 5), 3, odd)
        assert_equal(x, values(3, 5))
        dist.destroy_process_group(odd)

    # Asynchronous calls of different groups may come in any order.
    groups = [dist.group.WORLD, dist.new_group()]
    tensors = [values(rank, 2_000_000), 2 * values(rank, 2_000_000)]
    order = [rank % 2, 1 - rank % 2]
    for work in [dist.all_reduce(tensors[it], group=groups[it], async_op=True) for it in order]:
        work.wait()
    assert_equal(tensors, [sum(of_all(2_000_000)), 2 * sum(of_all(2_000_000))])
    dist.destroy_process_group()


def test_subgroups_and_meshes_work():
    # Under MPS a process has only two hardware queues, so its streams would wait for each other.
    run(4, in_subgroups, env={"CUDA_DEVICE_MAX_CONNECTIONS": "8"})


def beside_gloo(backend):
    rank = join(backend)
    # These have CUDA tensors on a GPU, and CPU tensors otherwise.
    dist.all_reduce(x := values(rank, 4))
    assert_equal(x, sum(of_all(4)))
    dist.all_gather_into_tensor(x := values(0, 8), values(rank, 4), async_op=True).wait()
    assert_equal(x, torch.cat(of_all(4)))
    batch = [dist.P2POp(dist.irecv, x, 1 - rank), dist.P2POp(dist.isend, values(rank, 8), 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_equal(x, values(1 - rank, 8))

    # Only gloo has these.
    dist.all_reduce(sparse := torch.eye(2)[rank].to_sparse(), group=dist.new_group())
    assert sparse.to_dense().tolist() == [1, 1]
    if rank == 0:
        assert dist.recv(inbox := torch.zeros(1)) == 1 and inbox.item() == 7
    else:
        dist.send(torch.tensor([7.0]), 0)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([[4.0 * rank]])).backward()
    assert model.module.weight.grad.item() == 2
    with pytest.raises(ValueError, match="takes no cpu tensors"):
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="cuda:gin"))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:gin", "cuda:gin,cpu:gloo"])
def test_a_group_can_leave_its_cpu_tensors_to_gloo(backend):
    run(2, beside_gloo, backend, env={"GLOO_SOCKET_IFNAME": "lo"})


def calling_from_callbacks():
    rank = join()
    first, chained, second = (torch.tensor([value]) for value in [1, 10, 100])
    gate = dist.new_group()
    # Rank 0 has queued its second call before its first ends. Rank 1's first ends before it has a callback.
    if rank == 1:
        dist.barrier(gate)
    work = dist.all_reduce(first, async_op=True)
    if rank == 1:
        work.wait()
    future = work.get_future().then(lambda _: dist.all_reduce(chained))
    work = dist.all_reduce(second, async_op=True)
    if rank == 0:
        dist.barrier(gate)
    future.wait()
    work.wait()
    assert [first.item(), chained.item(), second.item()] == [2, 20, 200]
    dist.destroy_process_group()


def test_calls_from_callbacks_have_the_same_order_on_all_ranks():
    run(2, calling_from_callbacks)


def die():
    if IS_CUDA:
        torch.cuda.synchronize()  # Under MPS, a killed kernel can fail the other processes' too.
    os.kill(os.getpid(), signal.SIGKILL)


def after_a_death(how):
    rank = join()
    group = dist.new_group([1, 2, 3])
    if rank == 0:
        with pytest.raises(gin_rt.PeerFailedError) as caught:
            dist.recv(torch.zeros(1), 3)
        return caught.value.culprit
    x = values(rank, 1000)
    dist.all_reduce(x, group=group)
    if how == "graph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(50):
                dist.all_reduce(x, group=group)
    dist.barrier(group)
    if rank == 3:
        die()
    seen = []
    with pytest.raises(gin_rt.PeerFailedError, match="rank 3") as caught:
        if how == "graph":
            graph.replay()
        elif how == "async":
            dist.all_reduce(x, group=group, async_op=True).wait()
        else:
            dist.all_reduce(x, group=group)
        seen.append(x[0].item())
    assert not seen
    with pytest.raises(gin_rt.PeerFailedError, match="rank 3"):
        dist.broadcast(x, 1, group)
    dist.destroy_process_group(group)
    return caught.value.culprit


@pytest.mark.parametrize("how", ["sync", "async", pytest.param("graph", marks=needs_gpu)])
def test_no_result_can_be_read_after_a_death_and_the_error_has_the_jobs_rank(how):
    assert run(4, after_a_death, how, may_die=[3]) == [3, 3, 3, DIED]


def after_an_exit():
    rank = join()
    gate = dist.new_group()
    works = []
    # Rank 0 has made all its calls before rank 1 makes any.
    if rank == 1:
        dist.barrier(gate)
    for _ in range(3):
        works.append(dist.all_reduce(torch.ones(1), async_op=True))
    if rank == 0:
        dist.barrier(gate)
        atexit._run_exitfuncs()  # multiprocessing would not.
        return
    for work in works:
        work.wait()
        assert work.result()[0].item() == 2
    with pytest.raises(gin_rt.PeerFailedError, match="rank 0 has left"):
        dist.recv(torch.zeros(1), 0)


def test_a_rank_that_exits_finishes_its_collectives_and_is_then_not_waited_for():
    # torchrun's store would outlive rank 0.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    run(2, after_an_exit, env={"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"})


def disagreeing():
    rank = join()
    seen = []
    with pytest.raises(gin_rt.MismatchError, match="of 5 f32"):
        dist.all_reduce(x := values(rank, 4 + rank))
        seen.append(x[0].item())
    assert not seen
    dist.destroy_process_group()


def test_calls_that_disagree_fail_on_all_ranks():
    run(2, disagreeing)


def with_errors_on_other_links():
    join()
    links = [dist.new_group().links.cpu.link for _ in range(4)]

    def fail(_):
        raise gin_rt.DeadlineError("late", "timeout", 0)

    def fail_kernel(link):
        _on_kernel_error(weakref.ref(link), gin_rt.DeadlineError("late", "timeout", 0))

    # Nothing has waited for this call, so the application knows of no failure.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(links[0].call, fail)
    with pytest.raises(gin_rt.DeadlineError):
        fail_kernel(links[1])
    # Now it does, so only a call that it makes afterwards interrupts it again.
    fail_kernel(links[2])
    links[3].call(gin_rt.Communicator.barrier)
    with pytest.raises(gin_rt.DeadlineError):
        fail_kernel(links[3])


def test_a_kernels_error_is_withheld_only_if_the_application_has_had_it_since_the_call():
    run(1, with_errors_on_other_links)


def late_and_aborted():
    rank = join()
    dist.all_reduce(x := values(rank, 4))
    slow = dist.new_group(timeout=datetime.timedelta(seconds=100))
    dist.all_reduce(x, group=slow)
    with pytest.raises(ValueError, match="to the original 100s"):
        slow.set_timeout(datetime.timedelta(hours=1))
    if rank == 0:
        dist.recv(torch.zeros(1), 1, slow)
        slow.set_timeout(datetime.timedelta(seconds=1))
        with pytest.raises(gin_rt.DeadlineError):
            dist.recv(torch.zeros(1), 1, slow)
        with pytest.raises(gin_rt.DeadlineError, match=r"ranks \[1\] have not come"):
            slow.monitored_barrier(datetime.timedelta(milliseconds=10))
        with pytest.raises(gin_rt.DeadlineError, match="rank 1"):
            dist.all_reduce(x, group=slow)
            x.tolist()
    else:
        dist.send(torch.zeros(1), 0, slow)
    dist.barrier()
    if rank == 0:
        dist.irecv(torch.zeros(1), 1)
        dist.distributed_c10d._abort_process_group()
        assert not dist.is_initialized()
        return
    with pytest.raises(gin_rt.PeerFailedError, match="rank 0"):
        dist.all_reduce(x)
        x.tolist()
    dist.destroy_process_group()


def test_a_timeout_names_the_late_rank_and_an_abort_ends_the_others_waits():
    run(2, late_and_aborted)


def interrupted():
    if join() == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            work.wait()
    else:
        with pytest.raises(gin_rt.PeerFailedError, match="rank 0"):
            dist.recv(torch.ones(1), 0)
    dist.destroy_process_group()


def test_ctrl_c_in_a_wait_aborts_the_group():
    run(2, interrupted)


def in_a_graph():
    rank = join(device_id=torch.device(DEVICE))
    x = torch.zeros(RANKS, 100_000, device=DEVICE)
    inbox = torch.empty_like(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums = x.clone()
        work = dist.all_reduce(sums, async_op=True)
        doubled = 2 * x
        work.wait()
        dist.all_gather(gathered := list(torch.empty_like(x)), doubled[0])
        batch = [
            dist.P2POp(dist.irecv, inbox, (rank - 1) % RANKS),
            dist.P2POp(dist.isend, x, (rank + 1) % RANKS),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    for step in range(1, 4):
        x.copy_(step * values(rank, *x.shape))
        graph.replay()
        dist.all_reduce(eager := x.clone())
        everyone = [step * it for it in of_all(*x.shape)]
        assert_equal([sums, eager, inbox], [sum(everyone), sum(everyone), everyone[rank - 1]])
        assert_equal(gathered, [2 * it[0] for it in everyone])
    dist.destroy_process_group()


@needs_gpu
def test_calls_can_be_captured():
    run(RANKS, in_a_graph)


def call_from_a_thread_with_no_python_frames():
    rank = join()
    x = values(rank, 5)
    works = queue.SimpleQueue()
    # All of these are C functions, as on the autograd engine's thread for a GPU, from which DDP calls.
    calls = map(works.put, map(dist.group.WORLD.allreduce, [[x]]))
    _thread.start_new_thread(list, (calls,))
    works.get(timeout=30).wait()
    assert_equal(x, sum(of_all(5)))
    dist.destroy_process_group()


def test_a_call_can_come_from_a_thread_with_no_python_frames():
    run(2, call_from_a_thread_with_no_python_frames)
