"""A dry run compiles what a real one would, and touches no array."""

import ctypes
import mmap

import numpy as np
import pytest

import cktile_jit as ck
from tests.support.kernels import add, random, window

PROT_NONE = 0


def untouchable(*shape, dtype=np.float32, offset=0):
    """To read or write it ends the process."""
    count = int(np.prod(shape))
    memory = mmap.mmap(-1, offset + count * np.dtype(dtype).itemsize)
    array = np.frombuffer(memory, dtype, count, offset).reshape(shape)
    start = ctypes.c_void_p(array.ctypes.data - offset)
    assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(len(memory)), PROT_NONE) == 0
    return array


@pytest.mark.parametrize("offset", [0, 1])
def test_it_compiles_what_a_simulation_runs(offset):
    x, hidden = np.zeros(8 * 256 * 4 + 1, np.uint8), untouchable(8, 256, offset=offset)
    x = x[offset:][: 8 * 256 * 4].view(np.float32).reshape(8, 256)
    with ck.dry_run("gfx1201") as dry:
        add[2](hidden, hidden, hidden)
        add[0](hidden, hidden, hidden)
    with ck.simulate("gfx1201") as real:
        add[2](x, x, x)
    assert [(n.kernel, n.grid) for n in dry.launches] == [(real.launches[0].kernel, (2, 1, 1))]
    with pytest.raises(ck.TileError, match="counts no conflicts"):
        _ = dry.launches[0].lds_conflict_cycles


def test_a_simulation_inside_only_sets_the_target_and_launches_run_afterwards():
    x, out = random(4, 256), np.zeros((4, 256), np.float32)
    with ck.simulate("gfx942"):
        with ck.dry_run("gfx950") as run, ck.simulate("gfx90a"):
            add[1](x, x, out)
        assert run.launches[0].kernel.target.name == "gfx90a" and not out.any()
        add[1](x, x, out)
    np.testing.assert_array_equal(out, 2 * x)


def test_ready_kernels_at_full_size():
    x = untouchable(16384, 4096, dtype=np.float16)
    with ck.dry_run("gfx942") as run:
        assert ck.ops.softmax(x).shape == x.shape
    assert run.launches and "v_exp_f32" in run.launches[0].kernel.asm


@pytest.mark.filterwarnings("ignore:.*timed nothing")
def test_a_tuned_kernel_is_tuned_without_its_arrays():
    @ck.autotune({"rounds": [3, 1]}, remember=False)
    @ck.tile_kernel
    def through_lds(x, *, rounds):
        tile, lds = ck.load_tile(window(x)), ck.make_lds_view((4, 256), x.dtype)
        for _ in range(rounds):
            ck.store_tile(lds, tile)
            ck.block_sync_lds()
            tile = ck.load_tile(lds, tile.distribution)
            ck.block_sync_lds()
        ck.store_tile(window(x), tile)

    x = untouchable(4096, 256)
    with ck.dry_run("gfx942") as run:
        through_lds[1024](x)
        assert [n.kernel for n in run.launches] == [through_lds.compile(x, rounds=1)]


def test_meta_tensors_keep_their_alignment_and_overlaps():
    torch = pytest.importorskip("torch")
    x = torch.empty(2**20, 2**16, device="meta")[:, :260]
    with ck.dry_run("gfx942") as run:
        add[1](x[:, 4:], x[:, 1:257], torch.empty_like(x))
        assert [spec.alignment for spec in run.launches[0].kernel.specs] == [16, 4, 16]
        assert ck.ops.softmax(x[:64]).is_meta
        with pytest.raises(ck.TileError, match="overlaps"):
            ck.ops.softmax(x[:64], out=x[1:65])
    with ck.simulate("gfx942"), pytest.raises(ck.TileError, match="is on 'meta'"):
        add[1](x, x, x)


def test_arrays_on_a_gpu_are_left_alone_though_a_plan_is_ready(torch):
    x, out = torch.tensor(random(8, 64)).cuda(), torch.tensor(np.zeros((8, 64), "f4")).cuda()
    for _ in range(2):
        ck.ops.softmax(x, out=torch.tensor(random(8, 64)).cuda())
        with ck.dry_run("gfx1100") as run:
            ck.ops.softmax(x, out=out)
        assert len(run.launches) == 1 and not out.cpu().numpy().any()
