import pytest

import cktile_jit as ck
from cktile_jit.selftest import hazards
from cktile_jit.selftest.inputs import Inputs


@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_kernels_that_provoke_llvms_faults_compile_without_them(name, monkeypatch):
    monkeypatch.setattr(hazards, "BLOCKS", 4)
    for check in hazards.hazard_checks(ck.get_target(name), Inputs()):
        before = check.arguments[check.output].copy()
        with ck.simulate(name) as run:
            check.launch(*check.arguments)
        assert (check.arguments[check.output] != before).any(), check.name
        assert not run.launches[0].kernel.hazards, check.name
