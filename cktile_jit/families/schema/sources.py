"""Where the timing model's constants come from. None was measured by this project."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple


class Basis(StrEnum):
    PUBLISHED = "published"
    #: Chosen so that the model matches published traces, which so are no test of it.
    FITTED = "fitted"
    GUESSED = "guessed"


class Source(NamedTuple):
    basis: Basis
    text: str


def published(text: str) -> Source:
    return Source(Basis.PUBLISHED, text)


def fitted(text: str) -> Source:
    return Source(Basis.FITTED, text)


def guessed(text: str = "no source") -> Source:
    return Source(Basis.GUESSED, text)


def tutorial(path: str) -> Source:
    """A page of AMD's tutorial kernels, which come with thread traces."""
    return published(f"ROCm/gfx950-gluon-tutorials, {path}")


GUESS = guessed()
CALCULATOR = published("ROCm/amd_matrix_instruction_calculator")
LLVM_SCHEDULE = published("LLVM, SISchedule.td")
WHITE_PAPER = published("AMD's white paper for the family")
RECALLED = guessed("the product's specification as recalled, not looked up")


def sourced(constants: Mapping[str, tuple[Any, Source]]) -> dict[str, Any]:
    """The fields of a record: each constant's value, and `sources` with each one's source."""
    values = {name: value for name, (value, _) in constants.items()}
    return {**values, "sources": {name: source for name, (_, source) in constants.items()}}
