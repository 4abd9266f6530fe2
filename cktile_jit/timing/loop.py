"""`report().timing`: what the model says of a kernel's hot loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from cktile_jit.errors import Location, TileError
from cktile_jit.families.schema.sources import Basis
from cktile_jit.layout.arguments import as_int
from cktile_jit.pictures import Picture
from cktile_jit.targets import Target, get_target
from cktile_jit.timing.drawing import timeline
from cktile_jit.timing.idling import idle_cycles
from cktile_jit.timing.kernel import KernelModel, busy_cycles
from cktile_jit.timing.steps import Action, Counted

Key = TypeVar("Key")

MATRIX_PIPE = "matrix pipe"
#: A unit that is this busy is what bounds the loop.
_SATURATED = 0.9
_SHOWN_LINES = 12


class IdleLine(NamedTuple):
    """The idle cycles of one pass that have one cause at one place."""

    cycles: float
    cause: str
    #: Innermost first. Empty for what belongs to no one line.
    where: tuple[Location, ...]
    #: The instruction with most of them.
    instruction: str


class LoopTiming:
    """A kernel's hot loop on one modelled compute unit. None of it is measured, or a card's speed.

    `.cycles` is the time in which every wave on the unit makes one pass, with as many `.blocks` as
    fit. A kernel with no loop is modelled whole, with a new block starting as each one ends.

    A gap in the pipe is blamed on the wave that ends it. If that wave stood at a barrier, the blame
    passes to the wave that came last.

    The model knows no data. A branch that a wave's id does not decide goes the way with most work,
    or else falls through. An inner loop of unknown length is passed once, and among loops with no
    products, inner ones count as hotter.
    """

    cycles: float
    """In which every wave on the unit makes one pass."""
    blocks: int
    """On the unit at once."""

    def __init__(
        self,
        model: KernelModel,
        blocks: int,
        counted: Counted | None = None,
        where: Callable[[int], tuple[Location, ...]] = lambda _: (),
    ) -> None:
        self._model, self._counted, self._where = model, counted, where
        self._pace = model.pace(blocks, counted)
        self.blocks, self.cycles = blocks, self._pace.cycles

    @property
    def matrix_use(self) -> float:
        """The share of cycles, from 0 to 1, in which the matrix pipes are busy."""
        return self.use[MATRIX_PIPE]

    @cached_property
    def use(self) -> dict[str, float]:
        """The same for the matrix pipe, the vector ALU, LDS and the memory path."""
        machine = self._model.machine
        steps = [step for wave in self._pace.unit.waves for step in wave.program.steps]
        nbytes = sum(step.amount for step in steps if step.action is Action.MEMORY)
        in_flight = nbytes * machine.memory_latency / machine.memory_flight
        busy = {
            MATRIX_PIPE: busy_cycles(steps, Action.PRODUCT) / machine.simds,
            "vector ALU": busy_cycles(steps, Action.VECTOR) / machine.simds,
            "LDS": busy_cycles(steps, Action.LDS),
            "memory path": max(busy_cycles(steps, Action.MEMORY), in_flight),
        }
        return {unit: min(cycles / self.cycles, 1.0) for unit, cycles in busy.items()}

    @property
    def bound(self) -> str:
        """A unit that is at least 90% busy, or else the main cause of idling."""
        busiest = max(self.use, key=self.use.__getitem__)
        return busiest if self.use[busiest] >= _SATURATED else next(iter(self.idle))

    @property
    def pipe(self) -> str:
        """Whose idle cycles are counted: the matrix pipe's, or with no products, the ALU's."""
        return MATRIX_PIPE if self.matrix_use else "vector ALU"

    @cached_property
    def idle(self) -> dict[str, float]:
        """The mean SIMD's idle cycles in one pass, by cause, the most first."""
        return _totals((cause, cycles) for (cause, _), cycles in self._idle.items())

    @cached_property
    def idle_lines(self) -> list[IdleLine]:
        """The same by source line. It takes a second compile, with line directives."""
        instructions, lines = self._model.code.instructions, dict[Any, IdleLine]()
        for (cause, at), cycles in self._idle.items():
            where, text = ((), "") if at is None else (self._where(at), instructions[at].text)
            key = cause, where or text.partition(" ")[0]
            known = lines.get(key, IdleLine(0, cause, where, text))
            lines[key] = known._replace(cycles=known.cycles + cycles)
        return sorted(lines.values(), key=lambda line: -line.cycles)

    @cached_property
    def _idle(self) -> dict[tuple[str, int | None], float]:
        unit = self._pace.unit
        share = self.cycles / (unit.end - unit.start) / len(unit.simds)
        each_simd = (
            idle_cycles(
                simd.products if self.matrix_use else simd.vectors,
                [wave for wave in unit.waves if wave.simd == number],
                unit.start,
                unit.end,
            )
            for number, simd in enumerate(unit.simds)
        )
        return _totals((key, n * share) for idle in each_simd for key, n in idle.items())

    @cached_property
    def conflict_cycles(self) -> float | None:
        """What bank conflicts add to a pass. None unless a simulation has counted them."""
        if (counted := self._counted) is None:
            return None
        operations = self._model.code.operations
        in_lds = {at for at, operation in enumerate(operations) if operation.name[:3] == "ds_"}
        if not any(map(counted, in_lds)):
            return 0.0
        without = self._model.pace(self.blocks, lambda at: None if at in in_lds else counted(at))
        return max(self.cycles - without.cycles, 0.0)

    @property
    def staggered(self) -> bool:
        """Whether some waves run a barrier behind the others, as in ping-pong."""
        return len({route.barriers_passed for route in self._model.routes if route.loop}) > 1

    @property
    def guesses(self) -> list[str]:
        """The machine's constants that have no source."""
        sources = self._model.machine.sources
        return [name for name, source in sources.items() if source.basis is Basis.GUESSED]

    def timeline(self, simds: Iterable[int] = (0,), passes: float = 1) -> Picture:
        """What each wave of these SIMDs does, over so many passes.

        A wave's row is blank while it waits for its turn.
        """
        unit, count = self._pace.unit, self._model.machine.simds
        numbers = [as_int(simd, "a SIMD's number", 0) for simd in simds]
        if not numbers or max(numbers) >= count or not passes > 0:
            raise TileError(
                f"a timeline shows some of the SIMDs 0 to {count - 1} for more than 0 passes, "
                f"not {numbers} for {passes}"
            )
        end = min(unit.start + passes * self.cycles, unit.end)
        panels = tuple(timeline(unit, simd, unit.start, end) for simd in numbers)
        return Picture((self.summary, self._setting), panels)

    @property
    def summary(self) -> str:
        what = "pass" if self._model.has_loop else "block"
        return (
            f"modelled: {self.pipe} {self.use[self.pipe]:.0%} busy, {self.cycles:,.0f} cycles a "
            f"{what}, bound by {self.bound}"
        )

    @property
    def _setting(self) -> str:
        model, lost = self._model, self.conflict_cycles
        conflicts = "not counted" if lost is None else f"cost {lost:,.0f} cycles"
        return (
            f"{self.blocks} x {len(model.routes)} waves{', staggered,' * self.staggered} on a "
            f"{model.target.unit.name} of {model.target}; bank conflicts {conflicts}"
        )

    def as_dict(self) -> dict[str, Any]:
        plain = "cycles blocks staggered matrix_use use bound pipe idle conflict_cycles guesses"
        return {
            "modelled": True,
            **{name: getattr(self, name) for name in plain.split()},
            "idle_lines": [
                {**line._asdict(), "where": [location._asdict() for location in line.where]}
                for line in self.idle_lines
            ],
        }

    def __repr__(self) -> str:
        rows = [
            self.summary,
            f"  {self._setting}",
            "  busy: " + ", ".join(f"{unit} {share:.0%}" for unit, share in self.use.items()),
            f"  idle: {describe_idle(self.idle)}",
        ]
        for cycles, cause, where, instruction in self.idle_lines[:_SHOWN_LINES]:
            place = f"{where[0].short}  {where[0].source}" if where else instruction
            rows += [f"  {cycles:>7,.0f}  {cause:<12}  {place}".rstrip()] * (cycles >= 1)
        return "\n".join(rows)


def model_loop(asm: str, target: str | Target, waves: int, blocks: int = 1) -> LoopTiming:
    """Model any compiler's AMDGPU assembly, with `blocks` blocks of `waves` waves on a unit."""
    if not isinstance(asm, str):
        raise TileError(f"`asm` is the assembly's text, not {type(asm).__name__}; pass `.asm`")
    model = KernelModel(asm, get_target(target), as_int(waves, "waves", 1))
    return LoopTiming(model, as_int(blocks, "blocks", 1))


def describe_idle(idle: Mapping[str, float]) -> str:
    return ", ".join(f"{cause} {n:,.0f}" for cause, n in idle.items() if n >= 1) or "none"


def _totals(amounts: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    """The greatest first."""
    totals = defaultdict[Key, float](int)
    for key, amount in amounts:
        totals[key] += amount
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
