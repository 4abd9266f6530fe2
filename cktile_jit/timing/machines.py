"""The model's constants for a target."""

from __future__ import annotations

from cktile_jit.errors import TileError
from cktile_jit.families.schema.card import Card
from cktile_jit.families.schema.machine import Machine
from cktile_jit.targets import Target, get_target


def machine_of(target: str | Target) -> Machine:
    """The constants of an AMD target's compute unit.

    Their `sources` say whether each is published, fitted or guessed. Most of RDNA's are guessed.
    """
    target = get_target(target)
    if target.tables.machine is None:
        raise TileError(
            f"the timing model reads AMD's machine code, and {target} has only PTX, which its "
            "driver compiles further; time the kernel on a card with `do_bench`"
        )
    return target.tables.machine


def card_of(target: str | Target) -> Card:
    """The typical card of an AMD target, on which a whole launch is modelled."""
    machine_of(target)  # It refuses what is not AMD's.
    target = get_target(target)
    card = target.tables.chips[target.name].card
    assert card is not None
    return card
