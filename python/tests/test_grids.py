"""Halo exchanges and pencil transposes, against NumPy's view of the whole grid."""

import itertools

import numpy as np
import pytest
import torch
from ranks import DEVICE, run

import gin_rt

PATHS = ["direct", "tcp"]
UNTOUCHED = 0


def whole(shape, dtype, seed=0):
    """The global array, which is the same on every rank and has no zeros."""
    values = np.random.default_rng(seed).integers(1, 120, (2, *shape))
    is_complex = np.dtype(dtype).kind == "c"
    return (values[0] + 1j * values[1] if is_complex else values[0]).astype(dtype)


def on_device(array):
    return torch.from_numpy(np.array(array)).to(DEVICE)


def torch_dtype(dtype):
    return torch.from_numpy(np.empty(0, dtype)).dtype


def with_halo(grid, owned, widths, periodic):
    """What a rank's array should hold after an exchange."""
    if grid[owned].size == 0:
        return grid[owned]
    for axis, (width, wraps) in enumerate(zip(widths, periodic, strict=True)):
        padding = [(0, 0)] * grid.ndim
        padding[axis] = width
        grid = np.pad(grid, padding, "wrap" if wraps else "constant")
    return grid[tuple(slice(s.start, s.stop + sum(w)) for s, w in zip(owned, widths, strict=True))]


GRIDS = [
    # The shape, the parts, the widths and what is periodic.
    ((11,), (4,), [(4, 1)], [True]),
    ((3,), (4,), [(1, 1)], [True]),  # The last rank owns nothing.
    ((9, 14), (2, 2), [(1, 1), (2, 2)], [False, True]),
    ((6, 5, 67), (1, 4, 1), [(1, 0), (2, 2), (0, 3)], [True, True, False]),
    ((17, 10, 40), (2, 1, 2), [(2, 2)] * 3, [True] * 3),
]


def structured(path):
    comm = gin_rt.Communicator(device=DEVICE, transport=path)
    kinds = [(np.float64, ()), (np.uint8, ()), (np.complex64, (3,))]
    for shape, parts, widths, periodic in GRIDS:
        halo = gin_rt.Halo(
            comm,
            shape,
            parts,
            width=widths,
            periodic=periodic,
            dtype=[torch_dtype(dtype) for dtype, _ in kinds],
            components=[None, None, 3],
        )
        place = np.unravel_index(comm.rank, parts)
        for axis, owned in enumerate(halo.owned):
            points = np.arange(shape[axis])
            assert list(points[owned]) == list(np.array_split(points, parts[axis])[place[axis]])
        fields = [comm.empty(halo.shape + more, dtype=torch_dtype(dtype)) for dtype, more in kinds]
        for step in range(3):
            grids = [whole(shape + more, dtype, step) for dtype, more in kinds]
            for field, grid in zip(fields, grids, strict=True):
                field[halo.interior] = on_device(grid[halo.owned])
            if step == 1:
                halo.start(*fields)
                halo.wait()
            else:
                halo.exchange(*fields)
            for field, grid in zip(fields, grids, strict=True):
                expected = with_halo(grid, halo.owned, widths, periodic)
                np.testing.assert_array_equal(field.cpu().numpy(), expected, strict=True)
    comm.host_barrier()


@pytest.mark.parametrize("path", PATHS)
def test_halos_hold_the_padded_grid(path):
    run(4, structured, path)


def own_boxes_in_teams():
    comm = gin_rt.Communicator(device=DEVICE)
    team = [comm.rank % 2 + 2, comm.rank % 2]
    rows = slice(None, 2) if comm.rank == team[0] else slice(2, None)
    grid = whole((7, 5), np.float32, comm.rank % 2)
    halo = gin_rt.Halo(comm, (7, 5), owned=(rows, slice(None)), periodic=True, ranks=team)
    # An existing tensor serves too, and the rank's own points may change before the wait.
    field = comm.register(torch.zeros(halo.shape, device=DEVICE))
    field[halo.interior] = on_device(grid[rows])
    halo.start(field)
    field[halo.interior] *= 2
    halo.wait()
    expected = with_halo(grid, halo.owned, [(1, 1)] * 2, [True] * 2).copy()
    expected[1:-1, 1:-1] *= 2
    np.testing.assert_array_equal(field.cpu().numpy(), expected)
    comm.host_barrier()


def test_teams_exchange_boxes_of_their_own_choice():
    run(4, own_boxes_in_teams)


def mesh():
    comm = gin_rt.Communicator(device=DEVICE)
    values = whole((60, 2), np.int32)
    ids = np.random.default_rng(comm.rank).permutation(60)
    is_own = ids % 3 == comm.rank
    ids = ids[is_own | (ids % 4 == 0)]
    is_own = ids % 3 == comm.rank
    halo = gin_rt.Halo.unstructured(
        comm, on_device(ids), np.flatnonzero(~is_own), dtype=torch.int32, components=2
    )
    field = comm.empty(*halo.shape, 2, dtype=torch.int32)
    field.copy_(on_device(values[ids] * is_own[:, None]))
    halo.exchange(field)
    np.testing.assert_array_equal(field.cpu().numpy(), values[ids])
    comm.host_barrier()


def test_a_mesh_gets_its_points_by_id():
    run(3, mesh)


def transposes(path):
    comm = gin_rt.Communicator(device=DEVICE, transport=path)
    cases = [
        ((10, 7, 5), (2, 2), np.complex128),
        ((3, 33, 70), (4, 1), np.int16),  # The last rank has no pencil along axes 1 and 2.
        ((16, 9, 40), (1, 4), np.float32),
    ]
    for (shape, parts, dtype), (axis_contiguous, in_place) in itertools.product(
        cases, [(False, False), (True, False), (True, True)]
    ):
        grid = whole(shape, dtype)
        pencils = gin_rt.Pencils(
            comm,
            shape,
            parts,
            dtype=torch_dtype(dtype),
            axis_contiguous=axis_contiguous,
            in_place=in_place,
        )
        src = pencils.empty(2)
        spare = src if in_place else pencils.empty(0)
        src.copy_(on_device(grid[pencils.owned(-1)]))
        for from_axis, to_axis in itertools.pairwise([2, 1, 0, 1, 2]):
            dst = pencils.view(spare, to_axis)
            pencils.transpose(dst, src, from_axis, to_axis)
            expected = grid
            cut = [axis for axis in range(3) if axis != to_axis]
            for axis, count, place in zip(cut, parts, divmod(comm.rank, parts[1]), strict=True):
                expected = np.array_split(expected, count, axis)[place]
            np.testing.assert_array_equal(dst.cpu().numpy(), expected, strict=True)
            assert dst.shape == pencils.shape(to_axis) == grid[pencils.owned(to_axis)].shape
            assert dst.numel() == 0 or dst.stride(to_axis if axis_contiguous else 2) == 1
            src, spare = dst, src
    comm.host_barrier()


@pytest.mark.parametrize("path", PATHS)
def test_each_pencil_is_its_slice_of_the_grid(path):
    run(4, transposes, path)


def numpy_arrays():
    comm = gin_rt.Communicator(device="cpu")
    grid = whole((6, 1, 5), np.complex128)
    pencils = gin_rt.Pencils(comm, grid.shape, (2, 1), dtype=np.complex128, axis_contiguous=True)
    z, y, x = pencils.empty(2), pencils.empty(1), pencils.empty(0)
    z[...] = np.fft.fft(grid[pencils.owned(2)], axis=2)
    pencils.transpose(y, z, from_axis=2, to_axis=1)
    y[...] = np.fft.fft(y, axis=1)
    pencils.transpose(x, y, from_axis=1, to_axis=0)
    np.testing.assert_allclose(np.fft.fft(x, axis=0), np.fft.fftn(grid)[pencils.owned(0)])

    halo = gin_rt.Halo(comm, [4], [2], dtype="int8")
    field = comm.empty(halo.shape, dtype=np.int8)
    field[halo.interior] = np.arange(1, 5)[halo.owned]
    halo.exchange(field)
    assert list(field) == [[UNTOUCHED, 1, 2, 3], [2, 3, 4, UNTOUCHED]][comm.rank]
    comm.host_barrier()


def test_numpy_arrays_serve_for_an_fft_and_a_halo():
    run(2, numpy_arrays, env={"GIN_BACKEND": "cpu"})


def mistakes():
    comm = gin_rt.Communicator(device=DEVICE)

    def refused(words, call, *args, **keywords):
        with pytest.raises((ValueError, TypeError), match=words):
            call(*args, **keywords)

    refused("1 to 3 dimensions", gin_rt.Halo, comm, (2, 2, 2, 2), (2, 1, 1, 1))
    refused("whose product is 2", gin_rt.Halo, comm, (8, 8), (2, 2))
    refused("either `parts` or `owned`", gin_rt.Halo, comm, (8,))
    refused("one for each dimension", gin_rt.Halo, comm, (8, 8), (2, 1), width=[1, 1, 1])
    refused("a step of 2", gin_rt.Halo, comm, (8,), owned=[slice(0, 8, 2)])
    refused("`ids` must be", gin_rt.Halo.unstructured, comm, [0, -1], [])
    with pytest.raises(gin_rt.Error, match="overlap"):
        gin_rt.Halo(comm, (8,), owned=[slice(0, 5)])
    with pytest.raises(gin_rt.MismatchError):
        gin_rt.Halo(comm, (8,), (2,), dtype=[torch.int32, torch.float32][comm.rank])

    halo = gin_rt.Halo(comm, (8, 4), (2, 1))
    field = comm.empty(halo.shape)
    refused("not symmetric", halo.exchange, torch.zeros(halo.shape, device=DEVICE))
    refused(r"must have \[6, 6\]", halo.exchange, field.view(4, 9))
    refused("must be float32", halo.exchange, field.view(torch.int32))
    refused("must be contiguous", halo.exchange, field.T)
    refused("must begin where", halo.exchange, comm.empty(2, *halo.shape)[1])
    refused("1 fields, but 2", halo.exchange, field, field)
    refused("no exchange has been started", halo.wait)
    halo.start(field)
    refused("call `wait` first", halo.exchange, field)
    halo.wait()
    halo.close()
    refused("closed", halo.exchange, field)

    refused("three numbers", gin_rt.Pencils, comm, (4, 4), (2, 1))
    pencils = gin_rt.Pencils(comm, (4, 4, 4), (2, 1), axis_contiguous=True)
    z, y = pencils.empty(2), pencils.empty(1)
    refused("between axis 1 and another", pencils.transpose, y, z, 2, 0)
    refused("no axis 3", pencils.shape, 3)
    refused("a pencil along axis 1 has", pencils.transpose, comm.empty(y.shape), z, 2, 1)
    refused("needs `in_place`", pencils.transpose, pencils.view(z, 1), z, 2, 1)
    refused("takes 128 bytes", pencils.view, comm.empty(3), 0)
    pencils.transpose(y, z, 2, 1)
    comm.synchronize()
    comm.host_barrier()


def test_mistakes_are_named_and_leave_the_plan_usable():
    run(2, mistakes)
