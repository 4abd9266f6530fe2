import re
from itertools import islice

import numpy as np
import pytest

from cktile_jit import selftest
from cktile_jit.runtime import device_for
from cktile_jit.selftest import command
from cktile_jit.selftest.check import Check
from cktile_jit.selftest.questions import Question


def test_with_no_card_it_says_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr("cktile_jit.runtime.placement.find_driver", lambda: None)
    assert selftest.main() == 2
    assert re.search("No GPU to test: .*(device|not installed)", capsys.readouterr().out)


@pytest.mark.numba_hip
def test_a_card_that_differs_from_the_simulator_is_reported(stand_in, monkeypatch, capsys):
    def off_by_one_on_the_card(out):
        out[3] = device_for() is not None

    def some_checks(target):
        yield from islice(all_checks(target), 0, 72, 12)
        yield Check("planted", off_by_one_on_the_card, (np.zeros(5),))

    all_checks = command.checks
    monkeypatch.setattr(command, "checks", some_checks)
    monkeypatch.setattr(command, "questions", lambda _: [Question("Does it rain?", lambda: "no")])
    assert selftest.main() == 1
    report = capsys.readouterr().out
    assert "HIP device 0 (Stand-in Instinct" in report and "toolchain numba-hip" in report
    assert "at (3,) the card gives 1.0 and the simulator 0.0" in report
    assert "agree with the simulator, 1 do not\n" in report
    assert "Does it rain? " in report and report.endswith(" no\n")


@pytest.mark.gpu
def test_this_card_agrees_with_the_simulator():
    assert selftest.main() == 0
