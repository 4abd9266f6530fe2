"""The formula against the full model, and the tiles that it gives `ops.matmul`."""

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.ops.gemm.config import Config
from cktile_jit.ops.gemm.plan import choose
from cktile_jit.ops.gemm.problem import Sizes, Source


def launches(target, m, n, k, **options):
    a, b = np.empty((m, k), np.float16), np.empty((n, k), np.float16).T
    with ck.dry_run(target) as run:
        ck.ops.matmul(a, b, **options)
    return run.launches


@pytest.mark.parametrize(
    ("target", "block"), [("gfx942", (64, 64, 128)), ("gfx1201", (128, 128, 32))], ids=str
)
def test_an_outline_is_near_the_model_of_the_compiled_kernel(target, block):
    pipeline = ck.GemmPipeline(ck.float16, ck.float16, block, target=target)
    outline = ck.pipelines.gemm_outline(pipeline)
    for size in (512, 2048):
        (launch,) = launches(target, size, size, 1024, block=block)
        cycles = outline.cycles(launch.timing.blocks, 1024 // block[2], 2 * size * (2048 + size))
        assert cycles == pytest.approx(launch.timing.cycles, rel=0.25)


@pytest.mark.parametrize(
    ("target", "sizes", "tile", "split_tiles"),
    [
        ("gfx942", (16, 4096, 4096), (16, 64), 64),
        ("gfx942", (4096, 4096, 4096), (256, 256), 0),
        ("gfx942", (4608, 4608, 1024), (128, 128), 0),  # 324 large tiles, for 304 units.
        ("gfx942", (5120, 4096, 8192), (256, 256), 16),  # 320, with a K that is worth sharing.
        ("gfx950", (1024, 1024, 1024), (64, 64), 0),
        ("gfx1201", (1024, 1024, 1024), (128, 128), 0),
    ],
    ids=str,
)
def test_matmuls_tile_follows_how_the_card_is_filled(target, sizes, tile, split_tiles):
    source = Source(ck.float16, True, True)
    config, split = choose(ck.get_target(target), source, source, Sizes(1, *sizes), Config(), None)
    tiles = -(-sizes[0] // tile[0]) * -(-sizes[1] // tile[1])
    assert (config.block[:2], (split.parts > 1) * (tiles - split.whole)) == (tile, split_tiles)
