"""Registering tensors of torch's caching allocator, which share its segments."""

import gc

import pytest
import torch
from ranks import DEVICE, run

import gin_rt

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="needs GIN_BACKEND=cuda")

MIB = 1 << 20


def pattern(rank, count):
    return torch.arange(count, dtype=torch.int32, device=DEVICE) * 3 + rank


def registered(is_mapped):
    comm = gin_rt.Communicator(device=DEVICE, transport="direct")
    peer = 1 - comm.rank
    before = torch.cuda.memory_allocated()
    # The ranks' tensors lie at different places in their segments. The last spans three chunks of 20 MiB.
    padding = [torch.empty((1 + 6 * comm.rank) * size, device=DEVICE) for size in (128, MIB)]
    tensors = [pattern(comm.rank, count) for count in (100, 3000, MIB, 12 * MIB)]
    views = [comm.register(tensor[1 + comm.rank :][: len(tensor) - 2]) for tensor in tensors]
    for view in views:
        theirs = pattern(peer, len(view) + 2)[1 + peer :][: len(view)]
        mapped = comm.peer_view(view, peer)
        assert (mapped is not None) == is_mapped
        assert mapped is None or torch.equal(mapped, theirs)
        half = len(view) // 2
        comm.synchronize()
        comm.host_barrier()
        comm.put(peer, view[half:], view[:half], signal=0)
        comm.wait(peer, 0)
        assert torch.equal(view[half:], theirs[:half])
        comm.synchronize()
    del mapped, theirs, view
    # Each is released by itself, and its neighbours in the segment go on working.
    while views:
        comm.deregister(views.pop(0))
        torch.cuda.empty_cache()
        if views:
            views[0][0] = len(views)
            comm.put(peer, views[0][1:2], views[0][:1], signal=0)
            comm.wait(peer, 0)
            assert views[0][1] == len(views)
    del tensors, padding
    gc.collect()
    assert torch.cuda.memory_allocated() == before
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
    comm.host_barrier()


@pytest.mark.parametrize("expandable", [False, True])
def test_tensors_are_on_the_direct_path_and_come_back(expandable):
    settings = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    run(2, registered, True, env=settings)


def test_segments_that_cannot_be_exported_are_staged():
    settings = {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
    }
    run(2, registered, False, env=settings)
