"""A cycle model of AMD's compute units, run on a kernel's assembly. It measures nothing.

machines   a target's constants, which `families` has with their sources
routes     each wave's way through the code; `identity` follows the branches that its id decides
steps      what each instruction asks of the unit
unit       runs the waves
kernel     the last three together, until the unit is in its stride
counts     bank conflicts, cache lines and trip counts, from a simulation
loop       the result for the hot loop; `idling` finds its causes, and `drawing` its timeline
occupancy  how many blocks fit on a unit
cards      from one unit's blocks to a whole card's
launch     the result for a whole grid
outline    the same by a formula, for a kernel that has not been compiled
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cktile_jit.families.schema.card import Card
from cktile_jit.families.schema.machine import Machine
from cktile_jit.timing.machines import card_of, machine_of
from cktile_jit.timing.outline import Outline

if TYPE_CHECKING:
    from cktile_jit.timing.launch import LaunchTiming
    from cktile_jit.timing.loop import IdleLine, LoopTiming, model_loop
else:

    def __getattr__(name: str) -> Any:
        """A ready kernel's first call needs only an outline, and should not wait for the rest."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "launch" if name == "LaunchTiming" else "loop"
        return getattr(import_module(f"{__name__}.{module}"), name)


__all__ = [
    "Card",
    "IdleLine",
    "LaunchTiming",
    "LoopTiming",
    "Machine",
    "Outline",
    "card_of",
    "machine_of",
    "model_loop",
]
