"""`gin_rt.Moe`."""

import plain_moe
import pytest
import ranks
import torch
from plain_moe import assert_is_sum, values_of
from ranks import DEVICE

import gin_rt

SHAPE = {"hidden": 200, "topk": 3, "experts": 7}
PATHS = pytest.mark.parametrize("path", ["direct", "tcp"])


def run_experts(moe, outputs, experts=None):
    """Fills `outputs` from the plan's rows. `experts` has the number of each local expert."""
    received = moe.received if moe.scales.numel() == 0 else (moe.received, moe.scales)
    values = values_of(received)
    segments = zip(experts or moe.local_experts, moe.offsets.tolist(), moe.counts.tolist(), strict=True)
    for number, offset, count in segments:
        outputs[offset : offset + count] = plain_moe.expert(number, values[offset : offset + count])
    return outputs


def _steps():
    comm = gin_rt.Communicator()
    forms = [
        ("decode", torch.bfloat16, "f32"),
        ("decode", "float8_e4m3fn", "ue8m0"),
        ("prefill", "float8_e4m3fn", "f32"),
    ]
    for mode, dtype, scale_format in forms:
        moe = gin_rt.Moe(comm, tokens=6, mode=mode, dtype=dtype, scale_format=scale_format, **SHAPE)
        is_fp8 = dtype != torch.bfloat16
        assert (moe.pitch, moe.received.shape, moe.received.device) == (
            208,
            (moe.rows, 208),
            torch.device(DEVICE),
        )
        for step in range(4):
            # The ranks have different numbers of tokens, and make their calls in different ways.
            way = step + comm.rank
            given = plain_moe.batch(step, comm.rank, [6, 0, 1, 5][way % 4], **SHAPE)
            x, scales = given.x, None
            if is_fp8 and way % 3 == 0:
                x, scales = plain_moe.quantise(x, packed=scale_format == "ue8m0")
                scales = scales.T.contiguous().T if way % 2 else scales
            # These ids do not start on 16 bytes.
            ids = torch.cat([given.ids[:1], given.ids]).int()[1:] if way % 2 else given.ids
            if way % 2:
                dispatched = moe.dispatch_receive(moe.dispatch_send(x, ids, scales=scales))
            else:
                dispatched = moe.dispatch(x, ids, scales=scales)
            outputs = run_experts(moe, moe.outputs if way < 2 else torch.empty_like(moe.outputs))
            if step % 2:
                out = torch.empty_like(given.x)
                assert moe.combine_receive(moe.combine_send(outputs, given.weights, dispatched), out) is out
            else:
                out = moe.combine(outputs, given.weights, dispatched)
            assert_is_sum(out, given, is_fp8=is_fp8)
            assert not moe.lost[: len(out)].any()
    comm.synchronize()
    comm.host_barrier()


@PATHS
def test_steps_match_a_plain_layer(path):
    ranks.run(3, _steps, env={"GIN_TRANSPORT": path})


def _routings():
    comm = gin_rt.Communicator()
    moe = gin_rt.Moe(comm, tokens=5, mode="prefill", layout="rank", **SHAPE)
    batches = [plain_moe.batch(1, rank, 5, **SHAPE) for rank in range(comm.world_size)]
    given = batches[comm.rank]
    rows = plain_moe.rows_for(batches, moe.local_experts)
    routing = torch.empty(moe.routing_len(5), dtype=torch.int32, device=DEVICE)
    moe.save_routing(moe.dispatch(given.x, given.ids, weights=given.weights), routing)
    assert moe.origins[: len(rows)].tolist() == [list(row) for row in rows]

    x = given.x.new_ones(len(rows) + 1, 200)
    ids = given.ids.new_empty(len(x), 3)
    weights = given.weights.new_empty(len(x), 3)
    moe.copy_rows(x, ids=ids, weights=weights, zero_unused=True)
    assert torch.equal(x[:-1], plain_moe.gather([each.x for each in batches], rows))
    assert not x[-1].any()
    assert torch.equal(ids, moe.row_ids[: len(x)].long())

    moe.dispatch(-given.x, routing=routing)
    assert torch.equal(moe.received[: len(rows), :200], -x[:-1])
    moe.dispatch(given.x, given.ids.flip(0))
    outputs = plain_moe.weighted_experts(x, ids, weights, moe.local_experts.start)
    outputs = torch.nn.functional.pad(outputs, (0, 8)).bfloat16()
    assert_is_sum(moe.combine(outputs, None, moe.resume(routing, 5)), given)
    comm.synchronize()
    comm.host_barrier()


@PATHS
def test_a_saved_routing_is_followed_and_resumed(path):
    ranks.run(2, _routings, env={"GIN_TRANSPORT": path})


def _replicas():
    comm = gin_rt.Communicator()
    shape = {"hidden": 32, "topk": 2, "experts": 3}
    moe = gin_rt.Moe(comm, tokens=4, expert_slots=6, **shape)
    experts = [0, 1, 2, -1, 1, 2]
    moe.set_expert_map(experts)
    assert moe.expert_map == experts
    if comm.rank != 2:
        moe.mask([2])
        assert moe.masked.tolist() == [0, 0, 1]
        given = plain_moe.batch(2, comm.rank, 4, **shape)
        dispatched = moe.dispatch(given.x, given.ids)
        run_experts(moe, moe.outputs, [experts[slot] for slot in moe.local_experts])
        assert_is_sum(moe.combine(moe.outputs, given.weights, dispatched), given)
    comm.synchronize()
    comm.host_barrier()


def test_replicas_stand_in_for_a_masked_rank():
    ranks.run(3, _replicas)


def _bad_arguments():
    comm = gin_rt.Communicator()
    for error, text, options in [
        (TypeError, "needs `tokens`", {}),
        (TypeError, "no option `size`", {"tokens": 2, "size": 1}),
        (TypeError, "`tokens` cannot be -1", {"tokens": -1}),
        (ValueError, "`dtype` is torch.float32", {"tokens": 2, "dtype": torch.float32}),
        (ValueError, "`tokens` is 0", {"tokens": 0}),
    ]:
        with pytest.raises(error, match=text):
            gin_rt.Moe(comm, **SHAPE, **options)

    with torch.inference_mode():
        moe = gin_rt.Moe(comm, tokens=4, **SHAPE)
    x, ids, weights = given = plain_moe.batch(3, 0, 4, **SHAPE)
    for error, text, arguments in [
        (TypeError, "`x` must be bfloat16, not float32", (x.float(), ids)),
        (ValueError, r"`x` has the shape \[4, 100\]", (x[:, :100].contiguous(), ids)),
        (ValueError, "`x` must be contiguous", (x[::2], ids[:2])),
        (ValueError, r"`ids` has the shape \[3, 3\], but must have \[4, 3\]", (x, ids[:3])),
        (TypeError, "`ids` must be int64, not float32", (x, weights)),
        (TypeError, "either `ids` or `routing`", (x,)),
        (ValueError, "8 tokens were given", (x.repeat(2, 1), ids.repeat(2, 1))),
    ]:
        with pytest.raises(error, match=text):
            moe.dispatch(*arguments)
    with pytest.raises(gin_rt.Error, match="a top-k id is 7"):
        moe.dispatch(x, torch.full_like(ids, 7))
        comm.synchronize()

    dispatched = moe.dispatch(x, ids)
    run_experts(moe, moe.outputs)
    with pytest.raises(ValueError, match="must have rows of 208"):
        moe.combine(x, weights, dispatched)
    with pytest.raises(ValueError, match=r"`out` has the shape \[3, 200\]"):
        moe.combine(moe.outputs, weights, dispatched, torch.empty_like(x[1:]))
    assert_is_sum(moe.combine(moe.outputs, weights, dispatched), given)
    with pytest.raises(ValueError, match="has been used"):
        moe.combine(moe.outputs, weights, dispatched)
    comm.close()
    with pytest.raises(ValueError, match="closed"):
        moe.dispatch(x, ids)


def test_bad_arguments_are_named_and_leave_the_plan_usable():
    ranks.run(1, _bad_arguments)
