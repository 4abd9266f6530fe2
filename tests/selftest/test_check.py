import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.selftest.check import Check, difference


@pytest.mark.parametrize(
    "card, simulator, tolerance, agree",
    [
        (0.0, -0.0, 0, False),
        (np.nan, np.nan, 0, True),
        (np.nan, -np.nan, 0, False),
        (np.nan, -np.nan, 0.1, True),
        (np.nan, 1, 0.1, False),
        (1, np.inf, 0.1, False),
        (1.05, 1, 0.1, True),
        (1.15, 1, 0.1, False),
    ],
)
def test_no_tolerance_means_the_same_bits(card, simulator, tolerance, agree):
    results = iter((card, simulator))
    check = Check("", lambda out: out.fill(next(results)), (np.ones(3, "f4"),), tolerance)
    assert (difference(check, ck.get_target("sm_90")) is None) == agree
