from pathlib import Path

import numpy as np

import cktile_jit as ck
from cktile_jit.selftest.check import difference
from cktile_jit.selftest.programs import example_checks


def test_the_examples_are_among_the_checks():
    target, found = ck.get_target("gfx1201"), {}
    for check in example_checks(target, None):
        found[Path(check.name).stem] = check
    examples = {path.stem for path in (Path(__file__).parents[2] / "examples").glob("*.py")}
    assert examples - found.keys() == {"sharded_gemm"}
    gemm = found["gemm"]
    assert np.isnan(gemm.arguments[gemm.output]).all(), "as it was before the launch"
    with ck.simulate(target):
        assert difference(gemm, target) is None
