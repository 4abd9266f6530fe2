from unittest.mock import patch

import pytest

import cktile_jit as ck
from cktile_jit.runtime import CompiledKernel
from cktile_jit.selftest.questions import behaviour_questions
from cktile_jit.sim import Simulator
from cktile_jit.sim.families import FAMILIES, NO, YES, Family


def answers(questions, target):
    with ck.simulate(target, checks=False):
        return [question.answer() for question in questions]


@pytest.mark.parametrize(
    "target, expected",
    [
        ("gfx90a", "no no no yes yes"),
        ("gfx950", "yes no no no no"),
        ("gfx1201", "yes yes yes no no"),
    ],
)
def test_a_card_like_the_simulator_says_so(target, expected):
    found = answers(behaviour_questions(ck.get_target(target)), target)
    assert found == [f"{word}, as in the simulator" for word in expected.split()]


def test_a_card_unlike_it_gives_the_other_answers(monkeypatch):
    monkeypatch.setattr(CompiledKernel, "simulator", lambda self, _: Simulator(self.staged, False))
    questions = list(behaviour_questions(ck.get_target("gfx90a")))
    with patch.dict(FAMILIES, cdna2=Family(NO, YES)):
        found = answers(questions, "gfx90a")
    assert found == [f"{word}, UNLIKE the simulator" for word in ["yes", "yes", "yes", "no", "no"]]
