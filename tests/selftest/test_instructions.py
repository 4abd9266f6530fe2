import re

import pytest

import cktile_jit as ck
from cktile_jit.intrinsics.cooperative import cooperative_loads
from cktile_jit.intrinsics.lds_copies import lds_copies
from cktile_jit.selftest import instructions
from cktile_jit.selftest.inputs import Inputs


def assemblies(group, target):
    for check in group(target, Inputs()):
        with ck.simulate(target) as run:
            check.launch(*check.arguments)
        yield check, run.launches[0].kernel.asm


@pytest.mark.parametrize("name", ["gfx950", "gfx1201", "sm_90"])
def test_each_row_of_the_memory_tables_has_a_check_that_reaches_it(name):
    target = ck.get_target(name)
    rows = cooperative_loads(target) + lds_copies(target)
    for row, (check, asm) in zip(rows, assemblies(instructions.memory_checks, target), strict=True):
        assert re.search(rf"{row.name}(\.shared|\s)", asm), check.name


def test_atomics_are_checked_in_lds_too():
    for check, asm in assemblies(instructions.atomic_checks, ck.get_target("sm_90")):
        space = "shared" if check.name.endswith("LDS") else "global"
        assert re.search(rf"atom\.\S*{space}", asm), check.name


def test_lanes_are_checked_under_divergence():
    *_, (_, asm) = assemblies(instructions.lane_checks, ck.get_target("sm_90"))
    assert re.search(r"bar\.warp\.sync\s+%r", asm)
