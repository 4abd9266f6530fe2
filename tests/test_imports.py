"""What is slow to import is imported only where it is needed."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest

import cktile_jit as ck
from tests.support.kernels import random, scale

ROOT = Path(__file__).parents[1]
GEMM = """
import numpy as np
from examples.gemm import gemm_kernel
x = np.empty((64, 64), np.float16)
gemm_kernel.compile(x, x, x, block=(32, 32, 32), waves=(1, 1), target="sm_90")
ck.GemmPipeline
"""
SIMULATE = """
import numpy as np
from examples.gemm import gemm
with ck.simulate("gfx942"):
    gemm(*np.ones((3, 8, 8), np.float16), block=(64, 64, 32))
"""
LOAD = """
import numpy as np
x = np.empty((8, 16), np.float32)
ck.load_kernel("tests/runtime/saved_v1/scale").program.kernargs(x, x, 2.0)
"""


@pytest.mark.parametrize(
    "program, needless",
    [
        (GEMM, {"ml_dtypes", "cktile_jit.numba_bridge.target", "cktile_jit.sim"}),
        (SIMULATE, {"ml_dtypes"}),
        (LOAD, {"ml_dtypes", "numba", "llvmlite"}),
    ],
    ids=["a float16 GEMM", "its simulation", "a saved kernel"],
)
def test_needless_modules_are_not_imported(program, needless):
    script = f"import sys, cktile_jit as ck\n{program}\nprint(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "cktile_jit" in imported
    assert not needless.intersection(imported)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_the_collector_is_left_as_it_was(is_enabled):
    x = random(8, 16)
    (gc.enable if is_enabled else gc.disable)()
    try:
        ck.tile_kernel(scale.__wrapped__).compile(x, x, 0.5, target="sm_90")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
