"""A cycle model of AMD's compute units, run on a kernel's assembly. It measures nothing.

sources    where constants come from; `machines` has those of a unit, and `cards` of a card
routes     each wave's way through the code; `identity` follows the branches that its id decides
steps      what each instruction asks of the unit
unit       runs the waves
kernel     the last three together, until the unit is in its stride
counts     bank conflicts, cache lines and trip counts, from a simulation
loop       the result for the hot loop; `idling` finds its causes, and `drawing` its timeline
launch     the result for a whole grid
"""

from cktile_jit.timing.cards import Card, card_of
from cktile_jit.timing.launch import LaunchTiming
from cktile_jit.timing.loop import IdleLine, LoopTiming, model_loop
from cktile_jit.timing.machines import Machine, machine_of

__all__ = [
    "Card",
    "IdleLine",
    "LaunchTiming",
    "LoopTiming",
    "Machine",
    "card_of",
    "machine_of",
    "model_loop",
]
