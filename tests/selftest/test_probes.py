import os

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.runtime.hazards import SWITCH
from cktile_jit.selftest import probes
from cktile_jit.selftest.sequences import PROBES

pytestmark = pytest.mark.hazardous
GFX950 = ck.get_target("gfx950")
STORE = PROBES[1]


@pytest.mark.numba_hip
@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.question)
def test_each_variant_assembles_as_it_was_written(probe):
    scratch, out = np.zeros(16, np.uint8), np.zeros((1, 256), np.int32)
    for label, code in probe.codes.items():
        with probes._hazards_allowed():
            kernel = probes.run_sequence.compile(
                np.int32(1), scratch, out, code=code, target=GFX950
            )
            assert kernel.code_object.startswith(b"\x7fELF")
        assert "left out" not in kernel.asm
        if label == probe.allowed:
            assert not kernel.hazards
        elif label in probe.doubtful and "state" in label:
            assert kernel.hazards, "the checker takes the careful side"
    assert SWITCH not in os.environ


@pytest.mark.parametrize(
    "failing, verdict", [((), "no"), (("0 states",), "yes"), (tuple(STORE.codes), "unclear")]
)
def test_the_answer_follows_from_which_variants_fail(monkeypatch, failing, verdict):
    wrong = {code: 7 * (label in failing) for label, code in STORE.codes.items()}
    monkeypatch.setattr(probes, "_wrong_lanes", lambda _, code, target: wrong[code])
    monkeypatch.setattr(probes.find_toolchain(GFX950), "name", "numba-hip")
    assert probes._answer(STORE, GFX950).startswith(f"{verdict}: of ")
