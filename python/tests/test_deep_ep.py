"""`gin_rt.deep_ep`, beside a plain PyTorch MoE."""

import contextlib
import itertools
import os
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import plain_moe
import pytest
import ranks
import torch
import torch.distributed as dist
from plain_moe import assert_is_sum, gather, rows_for, values_of
from ranks import DEVICE

import gin_rt
from gin_rt import deep_ep

TOPK = 3
LOCAL_EXPERTS = 2
PATHS = pytest.mark.parametrize("path", ["direct", "tcp"])
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")


class Layer:
    """One rank of a layer, with a buffer of that `kind` on a gloo group."""

    def __init__(self, kind=deep_ep.Buffer, **options):
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self.rank = dist.get_rank()
        self.ranks = dist.get_world_size()
        self.experts = LOCAL_EXPERTS * self.ranks
        self.local = range(LOCAL_EXPERTS * self.rank, LOCAL_EXPERTS * (self.rank + 1))
        self.buffer = kind(dist.group.WORLD, **options)

    def batches(self, seed, most_tokens, hidden):
        """Every rank's batch. One rank has the most tokens, and in some steps one has none."""
        counts = [most_tokens, 0 if seed % 3 == 2 else 1, most_tokens - 1]
        return [
            plain_moe.batch(seed, rank, counts[(rank + seed) % 3], hidden, TOPK, self.experts)
            for rank in range(self.ranks)
        ]

    def batch(self, seed, most_tokens, hidden):
        return self.batches(seed, most_tokens, hidden)[self.rank]

    def run_batched_experts(self, received):
        numbers = torch.arange(self.local.start, self.local.stop, device=DEVICE)
        return plain_moe.expert(numbers[:, None], values_of(received)).bfloat16()

    def low_latency_step(self, given, most_tokens):
        x, ids, weights = given
        received, _, handle, _, hook = self.buffer.low_latency_dispatch(
            x, ids, most_tokens, self.experts, return_recv_hook=True
        )
        hook()
        return self.buffer.low_latency_combine(self.run_batched_experts(received), ids, weights, handle)[0]

    def normal_dispatch(self, x, given, **options):
        per_rank, _, per_expert, is_in_rank, _ = self.buffer.get_dispatch_layout(given.ids, self.experts)
        return self.buffer.dispatch(
            x, None, per_rank, None, is_in_rank, per_expert, given.ids, given.weights, **options
        )

    def run_experts_by_rank(self, received, ids, weights):
        return plain_moe.weighted_experts(values_of(received), ids, weights, self.local.start).bfloat16()

    def meet(self):
        if DEVICE != "cpu":
            torch.cuda.synchronize()
        dist.barrier()

    def kill_rank_1(self):
        self.meet()
        if self.rank == 1:
            os._exit(0)

    def finish(self):
        self.meet()
        self.buffer.destroy()

    def close_after_failure(self):
        """Steps that were queued behind the failed one fail too."""
        with contextlib.suppress(gin_rt.Error):
            self.buffer.destroy()


def finish_call(event, hook):
    if hook is not None:
        hook()
    elif event.event is not None:
        event.current_stream_wait()


def counts_of(batches, experts):
    return [len(rows_for(batches, [number])) for number in experts]


def _low_latency():
    layer = Layer(low_latency_mode=True)
    buffer = layer.buffer
    forms = [
        (1024, 4, {"use_fp8": False}),
        (1024, 4, {}),
        (1024, 4, {"round_scale": True, "use_ue8m0": True}),
        # DeepEP has neither such a hidden size nor such a number of rows.
        (133, 3, {"round_scale": True}),
    ]
    ways = [{}, {"async_finish": True}, {"return_recv_hook": True}]
    statistics = torch.zeros(LOCAL_EXPERTS, dtype=torch.int32, device=DEVICE)
    total = torch.zeros_like(statistics)
    for seed, ((hidden, most, form), way) in enumerate(itertools.product(forms, ways)):
        batches = layer.batches(seed, most, hidden)
        x, ids, weights = given = batches[layer.rank]
        received, counts, handle, event, hook = buffer.low_latency_dispatch(
            x, ids, most, layer.experts, statistics, **form, **way
        )
        finish_call(event, hook)
        rows = layer.ranks * most
        is_fp8 = form.get("use_fp8", True)
        assert (received[0] if is_fp8 else received).shape == (LOCAL_EXPERTS, rows, hidden)
        if is_fp8 and hidden == 1024:
            words, dtype = (2, torch.int32) if "use_ue8m0" in form else (8, torch.float32)
            assert (received[0].dtype, received[0].is_contiguous()) == (torch.float8_e4m3fn, True)
            assert (received[1].dtype, received[1].shape) == (dtype, (LOCAL_EXPERTS, rows, words))
            assert received[1].stride() == (words * rows, 1, rows)
        assert (counts.dtype, counts.tolist()) == (torch.int32, counts_of(batches, layer.local))
        total += counts
        assert torch.equal(statistics, total)
        for expert, number in enumerate(layer.local):
            indices = [index for _, index in rows_for(batches, [number])]
            assert sorted(handle[0][expert, : len(indices)].tolist()) == sorted(indices)

        outputs = layer.run_batched_experts(received)
        # SGLang does this to the tensors that it is done with.
        for tensor in [*(received if is_fp8 else [received]), counts]:
            tensor.set_(tensor.new_empty(0))
        # A handle can be combined again, and either time in place.
        for gain, zero_copy in [(1, seed % 2 == 0), (2, seed % 2 == 1), (4, True)]:
            if zero_copy:
                buffer.get_next_low_latency_combine_buffer(handle).copy_(outputs * gain)
            out = torch.empty_like(x) if gain == 2 else None
            argument = torch.zeros_like(outputs) if zero_copy else outputs * gain
            sums, event, hook = buffer.low_latency_combine(
                argument, ids, weights, handle, zero_copy=zero_copy, out=out, **way
            )
            finish_call(event, hook)
            assert out is None or sums is out
            assert_is_sum(sums / gain, given, is_fp8=is_fp8)
    layer.finish()


@PATHS
def test_low_latency_calls_in_each_form(path):
    ranks.run(3, _low_latency, env={"GIN_TRANSPORT": path})


def _two_batches():
    layer = Layer(low_latency_mode=True)
    buffer = layer.buffer

    def dispatch(given):
        return buffer.low_latency_dispatch(given.x, given.ids, 4, layer.experts, return_recv_hook=True)

    def combine(given, dispatched):
        outputs = layer.run_batched_experts(dispatched[0])
        return buffer.low_latency_combine(
            outputs, given.ids, given.weights, dispatched[2], return_recv_hook=True
        )

    # Layers that take turns share one plan.
    addresses = set()
    for seed in range(3):
        given = layer.batch(seed, 4, 128)
        dispatched = dispatch(given)
        dispatched[4]()
        addresses.add(dispatched[0][0].data_ptr())
        combine(given, dispatched)[2]()
    assert len(addresses) == 1

    for seed in range(0, 6, 2):
        first, second = layer.batch(seed, 4, 128), layer.batch(seed + 1, 4, 128)
        first_dispatch, second_dispatch = dispatch(first), dispatch(second)
        with pytest.raises(RuntimeError, match="at most two batches"):
            dispatch(first)
        with pytest.raises(RuntimeError, match="hook .* has not been called"):
            combine(first, first_dispatch)
        first_dispatch[4]()
        first_sums, _, first_hook = combine(first, first_dispatch)
        second_dispatch[4]()
        # An id that has become -1 since the dispatch is left out.
        second.ids[:, 0] = -1
        second_sums, _, second_hook = combine(second, second_dispatch)
        second_hook()
        first_hook()
        assert_is_sum(first_sums, first, is_fp8=True)
        assert_is_sum(second_sums, second, is_fp8=True)

    dispatches = []
    for _ in range(3):
        dispatches.append(dispatch(first))
        dispatches[-1][4]()
    with pytest.raises(RuntimeError, match="a later dispatch has replaced"):
        combine(first, dispatches[0])
    sums, _, hook = combine(first, dispatches[1])
    hook()
    assert_is_sum(sums, first, is_fp8=True)
    layer.finish()


@PATHS
def test_two_batches_are_in_flight_on_one_buffer(path):
    ranks.run(2, _two_batches, env={"GIN_TRANSPORT": path})


def _handles():
    layer = Layer(low_latency_mode=True, allow_mnnvl=True, use_fabric=True)  # As SGLang does on a GB200.
    buffer = layer.buffer
    x, ids, weights = given = layer.batch(0, 4, 128)
    received, counts, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, 4, layer.experts, return_recv_hook=True
    )
    with pytest.raises(RuntimeError, match="only between its dispatch and its combine"):
        handle[0]
    hook()
    with pytest.raises(RuntimeError, match="called already"):
        hook()
    assert (len(handle), handle[2:], handle[-1]) == (5, (4, 128, layer.experts), layer.experts)
    with pytest.raises(RuntimeError, match="GIN_DEEP_EP_ORDERED"):
        handle[:2]
    indices = [index for _, index in rows_for(layer.batches(0, 4, 128), layer.local[:1])]
    assert sorted(handle[-5][0, : counts[0]].tolist()) == sorted(indices)

    outputs = layer.run_batched_experts(received)
    with pytest.raises(ValueError, match="`topk_idx` has the shape"):
        buffer.low_latency_combine(outputs, ids[:, :1], weights, handle)
    # On a GPU, this is an assertion in a kernel.
    if DEVICE == "cpu":
        with pytest.raises(RuntimeError, match="must be its dispatch's, or -1"):
            buffer.low_latency_combine(outputs, ids.flip(1), weights.flip(1), handle)
    # The dispatch's own ids may be overwritten, if the combine gets a copy.
    given = given._replace(ids=ids.clone())
    ids.zero_()
    assert_is_sum(buffer.low_latency_combine(outputs, given.ids, weights, handle)[0], given, is_fp8=True)
    layer.low_latency_step(layer.batch(3, 4, 128), 4)
    with pytest.raises(RuntimeError, match="only between its dispatch and its combine"):
        handle[0]
    layer.finish()


def test_a_low_latency_handle_is_right_or_raises():
    ranks.run(2, _handles)


def _inference():
    layer = Layer(low_latency_mode=True)
    with torch.inference_mode():
        for seed in range(5):
            x, ids, weights = given = layer.batch(seed, 4, 128)
            received, counts, handle, _, _ = layer.buffer.low_latency_dispatch(x, ids, 4, layer.experts)
            assert counts.tolist() == counts_of(layer.batches(seed, 4, 128), layer.local)
            outputs = layer.run_batched_experts(received)
            for tensor in [*received, counts][seed : seed + 1]:
                tensor.set_(tensor.new_empty(0))
            sums = layer.buffer.low_latency_combine(outputs, ids, weights, handle)[0]
            assert_is_sum(sums, given, is_fp8=True)
    layer.finish()


def test_any_result_can_be_emptied_in_inference_mode():
    ranks.run(2, _inference)


def _asynchronous_steps():
    layer = Layer(low_latency_mode=True)
    buffer = layer.buffer
    x, ids, weights = given = layer.batch(0, 4, 128)
    spare_bytes = 32 << 20

    def step():
        received, _, handle, event, _ = buffer.low_latency_dispatch(
            x, ids, 4, layer.experts, async_finish=True
        )
        event.current_stream_wait()
        # The experts' outputs are part of a large block, as a real layer's are.
        values = layer.run_batched_experts(received)
        outputs = x.new_empty(spare_bytes // 2)[: values.numel()].view_as(values).copy_(values)
        sums, event, _ = buffer.low_latency_combine(outputs, ids, weights, handle, async_finish=True)
        held = weakref.ref(outputs)
        del outputs
        assert held() is not None
        event.current_stream_wait()
        del event
        assert held() is None
        return sums

    assert_is_sum(step(), given, is_fp8=True)
    if DEVICE != "cpu":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            before = torch.cuda.memory_reserved()
            sums = [step() for _ in range(12)]
            assert torch.cuda.memory_reserved() - before < 6 * spare_bytes
        graph.replay()
        assert_is_sum(sums[-1], given, is_fp8=True)
    layer.finish()


def test_an_event_holds_its_tensors_so_that_a_graph_can_reuse_them():
    ranks.run(2, _asynchronous_steps)


def _ordered():
    layer = Layer(low_latency_mode=True)
    batches = layer.batches(0, 6, 64)
    x, ids, _ = batches[layer.rank]
    received, _, handle, _, _ = layer.buffer.low_latency_dispatch(x, ids, 6, layer.experts, use_fp8=False)
    assert tuple(handle)[2:] == (6, 64, layer.experts)
    for expert, number in enumerate(layer.local):
        for source, packed in enumerate(handle[1][expert].tolist()):
            first, count = divmod(packed, 1 << 32)
            sent = batches[source]
            assert torch.equal(received[expert, first : first + count], sent.x[(sent.ids == number).any(1)])
    layer.finish()


def test_ordered_rows_are_grouped_by_source():
    ranks.run(3, _ordered, env={"GIN_DEEP_EP_ORDERED": "True"})


def _normal():
    layer = Layer()
    buffer = layer.buffer
    in_flight = []
    # The fourth batch outgrows the plan of the first, whose handle stays usable.
    shapes = [
        (5, 256, None),
        (5, 1024, "f32"),
        (4, 1024, "packed"),
        (140, 256, None),
        (6, 133, None),
        (3, 1024, "one"),
    ]
    for seed, (most, hidden, form) in enumerate(shapes):
        batches = layer.batches(seed, most, hidden)
        given = batches[layer.rank]
        sent = [each.x for each in batches]
        if form == "one":
            sent = [
                (each.x.to(torch.float8_e4m3fn), torch.ones_like(each.weights[:, :1])) for each in batches
            ]
        elif form:
            sent = [plain_moe.quantise(each.x, packed=form == "packed") for each in batches]
        per_rank, per_node, per_expert, is_in_rank, _ = buffer.get_dispatch_layout(given.ids, layer.experts)
        expected = [
            [any(i // LOCAL_EXPERTS == rank for i in ids) for rank in range(layer.ranks)]
            for ids in given.ids.tolist()
        ]
        assert (is_in_rank.tolist(), per_node) == (expected, None)
        assert torch.equal(per_rank, is_in_rank.sum(0).int())
        assert per_expert.tolist() == counts_of([given], range(layer.experts))

        is_async = seed % 2 == 1
        previous = buffer.capture() if seed % 3 == 1 else None
        received, ids, weights, counts, handle, event = layer.normal_dispatch(
            sent[layer.rank], given, expert_alignment=4, async_finish=is_async, previous_event=previous
        )
        assert (event.event is not None) == is_async
        with event:
            rows = rows_for(batches, layer.local)
        if form:
            for part in range(2):
                as_bytes = [
                    each[part]
                    .flatten()
                    .view(torch.uint8)
                    .view(len(each[0]), each[part].shape[1] * each[part].element_size())
                    for each in sent
                ]
                assert received[part].dtype == sent[0][part].dtype
                assert torch.equal(received[part].view(torch.uint8), gather(as_bytes, rows))
        else:
            assert torch.equal(received, gather(sent, rows))
        local_ids = gather([each.ids for each in batches], rows) - layer.local.start
        is_local = (local_ids >= 0) & (local_ids < LOCAL_EXPERTS)
        assert torch.equal(ids, torch.where(is_local, local_ids, -1))
        assert torch.equal(weights, gather([each.weights for each in batches], rows) * is_local)
        assert counts == [-(-count // 4) * 4 for count in counts_of(batches, layer.local)]
        if form == "one":
            received = received[0].float()
        in_flight.append(
            (batches, rows, layer.run_experts_by_rank(received, ids, weights), weights, handle, form)
        )

    for batches, rows, outputs, weights, handle, form in reversed(in_flight):
        given = batches[layer.rank]
        sums, returned, event = buffer.combine(outputs, handle, weights, async_finish=True)
        event.current_stream_wait()
        assert_is_sum(sums, given, is_fp8=form is not None)
        assert torch.equal(returned, given.weights * (given.ids >= 0))
        bias = torch.ones_like(sums)
        assert torch.equal(buffer.combine(outputs, handle, bias=(bias, bias))[0], sums + 1 + 1)

        # A backward pass sends other rows, of another type and width, along the same routes.
        again, *nothing, _ = buffer.dispatch(given.weights, handle)
        assert nothing == [None] * 4
        assert torch.equal(again, gather([each.weights for each in batches], rows))
    layer.finish()


@PATHS
def test_normal_dispatches_can_be_combined_in_any_order(path):
    ranks.run(3, _normal, env={"GIN_TRANSPORT": path})


def _without_ids_or_waiting():
    layer = Layer()
    batches = layer.batches(1, 5, 64)
    given = batches[layer.rank]
    rows = rows_for(batches, layer.local)
    expected = gather([each.x for each in batches], rows)
    per_rank, _, per_expert, is_in_rank, _ = layer.buffer.get_dispatch_layout(given.ids, layer.experts)
    received, ids, weights, counts, handle, _ = layer.buffer.dispatch(
        given.x, None, per_rank, None, is_in_rank, per_expert
    )
    assert (ids, weights, counts) == (None, None, counts_of(batches, layer.local))
    assert torch.equal(received, expected)
    assert handle[0][:, layer.rank].tolist() == [
        sum(source <= last for source, _ in rows) for last in range(layer.ranks)
    ]
    assert torch.equal(layer.buffer.combine(received, handle)[0], given.x * is_in_rank.sum(1, keepdim=True))

    received, ids, weights, counts, handle, _ = layer.normal_dispatch(given.x, given, num_worst_tokens=11)
    assert (len(received), counts) == (11, [])
    assert torch.equal(received[: len(rows)], expected)
    assert (ids[len(rows) :] == -1).all()
    assert_is_sum(layer.buffer.combine(layer.run_experts_by_rank(received, ids, weights), handle)[0], given)
    layer.finish()


def test_a_normal_dispatch_needs_no_ids_and_need_not_wait():
    ranks.run(2, _without_ids_or_waiting)


def run_expanded_experts(layer, received, weights, handle):
    """Finds each row's expert as the engines do, from the handle's prefix sums."""
    rows = torch.arange(len(weights), dtype=torch.int32, device=DEVICE)
    numbers = torch.searchsorted(handle.psum_num_recv_tokens_per_expert, rows, right=True) + layer.local.start
    return (plain_moe.expert(numbers, values_of(received)) * weights[:, None]).bfloat16()


def _elastic():
    layer = Layer(deep_ep.ElasticBuffer, num_max_tokens_per_rank=8, hidden=256, num_topk=TOPK, sl_idx=0)
    buffer = layer.buffer
    for seed, (expands, waits, is_fp8) in enumerate(itertools.product([False, True], repeat=3)):
        most = 4 if seed % 3 else 8
        batches = layer.batches(seed, most, 256)
        given = batches[layer.rank]
        statistics = torch.ones(LOCAL_EXPERTS, dtype=torch.int32, device=DEVICE)
        layout = {"do_expand": expands, "do_zero_padding": expands, "use_tma_aligned_col_major_sf": is_fp8}
        x = plain_moe.quantise(given.x) if is_fp8 else given.x
        received, ids, weights, handle, event = buffer.dispatch(
            x, given.ids, given.weights, statistics, layer.experts, most, 4,
            do_cpu_sync=waits, async_with_compute_stream=True, **layout,
        )  # fmt: skip
        event.current_stream_wait()

        counts = counts_of(batches, layer.local)
        aligned = [-(-count // 4) * 4 for count in counts]
        rows = rows_for(batches, layer.local)
        assert (statistics - 1).tolist() == handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
        assert handle.num_recv_tokens_per_expert_list == (aligned if waits else [])
        by_source = [sum(source <= last for source, _ in rows) for last in range(layer.ranks)]
        assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == by_source
        if expands:
            assert handle.psum_num_recv_tokens_per_expert.tolist() == [counts[0], aligned[0] + counts[1]]
            worst = -(-(layer.ranks * most * LOCAL_EXPERTS + 3 * LOCAL_EXPERTS) // 4) * 4
            assert (ids, weights.shape) == (None, (sum(aligned) if waits else worst,))
            assert not values_of(received)[counts[0] : aligned[0]].any()
            outputs = run_expanded_experts(layer, received, weights, handle)
        else:
            assert handle.psum_num_recv_tokens_per_expert.tolist() == [aligned[0], sum(aligned)]
            assert ids.shape == weights.shape == (len(rows) if waits else layer.ranks * most, TOPK)
            outputs = layer.run_experts_by_rank(received, ids, weights)
        if is_fp8:
            assert received[1].stride() == (1, -(-len(weights) // 4) * 4)
        sums, returned, _ = buffer.combine(outputs, handle, weights)
        assert_is_sum(sums, given, is_fp8=is_fp8)
        assert torch.equal(returned, given.weights * (given.ids >= 0))

        again = buffer.dispatch(x, handle=handle, **layout)[0]
        used = len(weights) if expands else len(rows)
        assert torch.equal(values_of(again)[:used], values_of(received)[:used])
    layer.finish()


@PATHS
def test_an_elastic_buffer_has_both_layouts(path):
    ranks.run(3, _elastic, env={"GIN_TRANSPORT": path})


def _early_prefix_sums():
    layer = Layer(deep_ep.ElasticBuffer, num_max_tokens_per_rank=4)
    batches = layer.batches(0, 4, 128)
    given = batches[layer.rank]
    for expands, name, total in [
        (False, "psum_num_recv_tokens_per_expert", sum(counts_of(batches, layer.local))),
        (True, "psum_num_recv_tokens_per_scaleup_rank", len(rows_for(batches, layer.local))),
    ]:
        *_, handle, event = layer.buffer.dispatch(
            *given, None, layer.experts, do_expand=expands, do_cpu_sync=False, async_with_compute_stream=True
        )
        with mock.patch.object(
            event.event, "current_stream_wait", wraps=event.event.current_stream_wait
        ) as wait:
            assert getattr(handle, name)[-1] == total
        wait.assert_called_once()
    layer.finish()


def test_prefix_sums_that_are_taken_early_wait_for_their_dispatch():
    ranks.run(2, _early_prefix_sums)


def _long_timeout():
    with mock.patch("gin_rt.deep_ep._elastic.Communicator", wraps=gin_rt.Communicator) as connect:
        Layer(deep_ep.ElasticBuffer, num_gpu_timeout_secs=900).finish()
    return connect.call_args.kwargs["timeout"]


def test_a_long_timeout_is_followed():
    assert ranks.run(1, _long_timeout) == [900]


def _one_reduction():
    layer = Layer(deep_ep.ElasticBuffer, num_max_tokens_per_rank=1, allow_multiple_reduction=False)
    x = torch.ones(1, 16, dtype=torch.bfloat16, device=DEVICE)
    ids = torch.arange(0, layer.experts, LOCAL_EXPERTS, device=DEVICE)[None]
    received, _, _, handle, _ = layer.buffer.dispatch(x, ids, num_experts=layer.experts)
    # BF16 cannot hold the sum of either node.
    outputs = received * [256, 1, -256, 0.5][layer.rank]
    assert layer.buffer.combine(outputs, handle)[0].tolist() == [[1.5] * 16]
    with pytest.raises(NotImplementedError, match="allow_multiple_reduction"):
        layer.buffer.dispatch(x, ids, num_experts=layer.experts, do_expand=True)
    layer.finish()


def test_an_elastic_buffer_can_round_a_sum_only_once():
    ranks.run(4, _one_reduction, env={"GIN_PRETEND_NODE_SIZE": "2"})


def _refusals():
    layer = Layer(low_latency_mode=True)
    buffer = layer.buffer
    x, ids, weights = given = plain_moe.batch(0, 0, 4, 128, 2, LOCAL_EXPERTS)
    dispatch = [x, ids, 4, layer.experts]
    received, _, handle, _, _ = buffer.low_latency_dispatch(*dispatch)
    combine = [layer.run_batched_experts(received), ids, weights, handle]
    for error, text, call in [
        (NotImplementedError, "use_logfmt", lambda: buffer.low_latency_combine(*combine, use_logfmt=True)),
        (NotImplementedError, "cost_stats", lambda: buffer.low_latency_dispatch(*dispatch, None, ids)),
        (
            NotImplementedError,
            "cost_stats",
            lambda: buffer.low_latency_combine(*combine, combine_wait_recv_cost_stats=ids),
        ),
        (
            NotImplementedError,
            "raw memory",
            lambda: buffer.get_local_buffer_tensor(torch.int8, torch.Size([1])),
        ),
        (NotImplementedError, "num_cpu_bytes", lambda: deep_ep.ElasticBuffer(buffer.group, num_cpu_bytes=1)),
        (NotImplementedError, "allow_nvlink", lambda: deep_ep.Buffer(buffer.group, 0, 0, True, 1, False)),
        (TypeError, "use_nvfp4", lambda: buffer.low_latency_dispatch(*dispatch, use_nvfp4=True)),
        (ValueError, "needs `round_scale`", lambda: buffer.low_latency_dispatch(*dispatch, use_ue8m0=True)),
        (ValueError, "4 tokens were given", lambda: buffer.low_latency_dispatch(x, ids, 3, layer.experts)),
        (ValueError, "`x` has the shape", lambda: buffer.low_latency_combine(x, *combine[1:])),
        (
            ValueError,
            "`out` has the shape",
            lambda: buffer.low_latency_combine(*combine, return_recv_hook=True, out=x[1:]),
        ),
        (RuntimeError, "GIN_DEEP_EP_ORDERED", lambda: handle[1]),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert_is_sum(buffer.low_latency_combine(*combine)[0], given, is_fp8=True)
    assert not hasattr(buffer, "low_latency_dispatch_fp4")
    # vLLM keeps its buffers by weak reference.
    assert weakref.ref(buffer)() is buffer
    layer.finish()
    with pytest.raises(ValueError, match="closed"):
        buffer.low_latency_dispatch(*dispatch)


def test_what_cannot_be_honoured_is_an_error():
    ranks.run(1, _refusals)


def without_rank_1(given):
    return given._replace(ids=given.ids.masked_fill(given.ids // LOCAL_EXPERTS == 1, -1))


def _a_rank_dies(enable_shrink):
    layer = Layer(low_latency_mode=True, enable_shrink=enable_shrink)
    buffer = layer.buffer
    given = layer.batch(0, 4, 128)
    assert_is_sum(layer.low_latency_step(given, 4), given, is_fp8=True)
    layer.kill_rank_1()
    if not enable_shrink:
        with pytest.raises(gin_rt.PeerFailedError) as raised:
            for _ in range(2):
                layer.low_latency_step(given, 4).cpu()
        layer.close_after_failure()
        return raised.value.culprit

    status = torch.ones(3, dtype=torch.int32, device=DEVICE)
    for _ in range(2):
        assert_is_sum(layer.low_latency_step(given, 4), without_rank_1(given), is_fp8=True)
        buffer.low_latency_query_mask_buffer(status)
        assert status.tolist() == [0, 1, 0]
        # vLLM's recovery.
        buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        buffer.low_latency_update_mask_buffer(1, True)
    return status.argmax().item()


@PATHS
@pytest.mark.parametrize("enable_shrink", [False, True])
def test_a_dead_rank_is_named_or_masked(path, enable_shrink):
    results = ranks.run(3, _a_rank_dies, enable_shrink, env={"GIN_TRANSPORT": path}, may_die=[1])
    assert results == [1, ranks.DIED, 1]


def _a_running_rank_is_masked():
    layer = Layer(low_latency_mode=True, enable_shrink=True)
    buffer = layer.buffer
    given = layer.batch(1, 4, 128)
    layer.low_latency_step(given, 4)
    if layer.rank != 1:
        buffer.low_latency_update_mask_buffer(1, True)
        buffer.low_latency_clean_mask_buffer()
        with pytest.raises(NotImplementedError, match=r"ranks \[1\] cannot come back"):
            layer.low_latency_step(given, 4)
        buffer.low_latency_update_mask_buffer(1, True)
        assert_is_sum(layer.low_latency_step(given, 4), without_rank_1(given), is_fp8=True)
    layer.finish()


def test_a_running_rank_can_be_masked_but_not_unmasked():
    ranks.run(3, _a_running_rank_is_masked)


def _a_rank_dies_in_prefill():
    layer = Layer()
    given = layer.batch(0, 4, 128)
    layer.normal_dispatch(given.x, given)
    layer.kill_rank_1()
    with pytest.raises(gin_rt.PeerFailedError) as raised:
        layer.normal_dispatch(given.x, given)
    return raised.value.culprit


def test_a_dead_rank_is_named_by_a_normal_dispatch():
    assert ranks.run(3, _a_rank_dies_in_prefill, may_die=[1]) == [1, ranks.DIED, 1]


def _graphs():
    layer = Layer(low_latency_mode=True)
    elastic = Layer(deep_ep.ElasticBuffer, num_max_tokens_per_rank=4)

    def elastic_step(given, expands):
        received, ids, weights, handle, _ = elastic.buffer.dispatch(
            *given, num_experts=layer.experts, do_expand=expands, do_cpu_sync=False
        )
        if expands:
            outputs = run_expanded_experts(layer, received, weights, handle)
        else:
            outputs = layer.run_experts_by_rank(received, ids, weights)
        sums, _, event = elastic.buffer.combine(outputs, handle, async_with_compute_stream=True)
        event.current_stream_wait()
        return sums

    def fresh(seed):
        return plain_moe.batch(seed, layer.rank, 4, 4096, TOPK, layer.experts)

    # The first calls are captured, and make the plans.
    given = fresh(0)
    graphs = []
    for _ in range(2):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            before = torch.cuda.memory_allocated()
            for _ in range(9):
                sums = [
                    layer.low_latency_step(given, 4),
                    elastic_step(given, False),
                    elastic_step(given, True),
                ]
        # The graph must not keep each layer's tensors.
        assert torch.cuda.memory_allocated() - before < 9 * given.x.nbytes
        graphs.append((graph, sums))

    # In one step, the ranks replay different graphs, or none.
    for seed in range(1, 7):
        for tensor, values in zip(given, fresh(seed), strict=True):
            tensor.copy_(values)
        if (way := (seed + layer.rank) % 3) == 2:
            for _ in range(9):
                sums = [
                    layer.low_latency_step(given, 4),
                    elastic_step(given, False),
                    elastic_step(given, True),
                ]
        else:
            graph, sums = graphs[way]
            graph.replay()
        for each, is_fp8 in zip(sums, [True, False, False], strict=True):
            assert_is_sum(each, given, is_fp8=is_fp8)
    layer.finish()
    elastic.finish()


@on_gpu
@PATHS
def test_steps_can_be_captured(path):
    ranks.run(2, _graphs, env={"GIN_TRANSPORT": path})


def _a_rank_dies_between_replays():
    layer = Layer(low_latency_mode=True)
    given = layer.batch(0, 4, 128)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums = layer.low_latency_step(given, 4)
    layer.kill_rank_1()
    with pytest.raises(gin_rt.PeerFailedError) as raised:
        graph.replay()
        assert_is_sum(sums.cpu(), given)
    layer.close_after_failure()
    return raised.value.culprit


@on_gpu
def test_a_dead_rank_is_named_though_only_graphs_run():
    assert ranks.run(2, _a_rank_dies_between_replays, may_die=[1]) == [1, ranks.DIED]


WHICH_DEEP_EP = """
import importlib.util, multiprocessing, site, sys
site.addsitedir(sys.argv[1])

def origin():
    return importlib.util.find_spec("deep_ep").origin

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(origin) == origin()
    import deep_ep.utils
    print(deep_ep.Buffer.__module__, deep_ep.utils.EventOverlap.__module__)
"""


def run_with_switch(folder, switch, program):
    """Runs a program where both the .pth file and another `deep_ep` are installed."""
    packages = folder / "packages"
    (packages / "deep_ep").mkdir(parents=True, exist_ok=True)
    (packages / "deep_ep/__init__.py").write_text("class Buffer: ...")
    (packages / "deep_ep/utils.py").write_text("class EventOverlap: ...")
    name = "gin_rt_deep_ep.pth"
    (packages / name).write_text((Path(gin_rt.__file__).parents[1] / name).read_text())
    (folder / "main.py").write_text(program)
    command = [sys.executable, folder / "main.py", packages]
    variables = {**os.environ, "GIN_DEEP_EP": switch}
    return subprocess.run(command, env=variables, text=True, capture_output=True, check=False)


@pytest.mark.parametrize(("switch", "expected"), [("Yes", "gin_rt.deep_ep"), ("0", "deep_ep")])
def test_the_switch_decides_what_import_deep_ep_gets(tmp_path, switch, expected):
    ended = run_with_switch(tmp_path, switch, WHICH_DEEP_EP)
    assert [module.startswith(expected) for module in ended.stdout.split()] == [True, True], ended.stderr


def test_a_mistyped_switch_is_an_error(tmp_path):
    ended = run_with_switch(tmp_path, "ture", WHICH_DEEP_EP)
    assert "GIN_DEEP_EP is 'ture', but must be 1 or 0" in ended.stderr


WHAT_STARTS = """
import site, sys
before = set(sys.modules)
site.addsitedir(sys.argv[1])
print([name for name in set(sys.modules) - before if not name.startswith("encodings")])
print(any(path.endswith("_alias") for path in sys.path))
"""


def test_the_switch_imports_nothing_while_it_is_off(tmp_path):
    for switch in ["", "0", "OFF", "False", "no"]:
        assert run_with_switch(tmp_path, switch, WHAT_STARTS).stdout.split() == ["[]", "False"]


def _execute(program):
    exec(program, {})  # noqa: S102


def test_the_manuals_program_runs():
    page = (Path(__file__).parents[2] / "docs/deep_ep.md").read_text()
    ranks.run(2, _execute, page.split("```python\n")[1].split("```")[0])
