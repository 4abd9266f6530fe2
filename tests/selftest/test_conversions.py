import pytest

import cktile_jit as ck
from cktile_jit.selftest import conversions
from tests.selftest.test_instructions import assemblies


@pytest.mark.parametrize("name", ["gfx942", "gfx950", "sm_90"])
def test_each_converter_has_a_check_that_reaches_it(name):
    for check, asm in assemblies(conversions.instruction_checks, ck.get_target(name)):
        assert check.name in asm
