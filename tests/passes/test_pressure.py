import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.module import CROWDED


@ck.tile_kernel
def scale(x, *, elements, times):
    spread = ck.coalesced_distribution((64 * elements,), x.dtype, 1)
    for start in ck.static_range(0, 64 * elements * times, 64 * elements):
        window = ck.make_tile_window(ck.make_naive_tensor_view(x), spread.lengths, (start,), spread)
        ck.store_tile(window, ck.load_tile(window) * 3)


@pytest.mark.filterwarnings("ignore::cktile_jit.TileWarning")
@pytest.mark.parametrize("elements, times, crowded", [(80, 4, False), (600, 1, True)])
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_only_what_is_held_at_once_crowds_a_kernel(elements, times, crowded, target):
    kernel = scale.compile(np.zeros(64, np.int32), elements=elements, times=times, target=target)
    assert (CROWDED in kernel.llvm_ir) == crowded == (kernel.spills > 0)
