"""Parts of a tile that cut across lanes. No lane holds one, but the simulator can print it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from cktile_jit.emit.carried import Carried
from cktile_jit.emit.operators import Operand
from cktile_jit.emit.trace import current_trace
from cktile_jit.errors import Location, TileError
from cktile_jit.module import Printed
from cktile_jit.tile.slicing import Subscript


@dataclass(frozen=True, eq=False, repr=False)
class Excerpt(Operand, Carried):
    """Any use but printing raises the subscript's refusal, and so does never being printed."""

    whole: Any
    subscript: tuple[range | int | None, ...]
    refusal: tuple[str, tuple[Location, ...]]

    carried = ("whole",)
    _rank = 2

    @staticmethod
    def of(whole: Any, subscript: Subscript, error: TileError) -> Excerpt:
        current_trace().findings.unprinted[error.where] = error.message
        return Excerpt(whole, tuple(subscript), (error.message, error.where))

    def refuse(self, *_: Any) -> NoReturn:
        raise TileError(*self.refusal)

    __getitem__ = __bool__ = __iter__ = refuse

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_"):
                raise AttributeError(name)
            self.refuse()

    @classmethod
    def _apply(cls, operation: str, operands: tuple[Any, ...]) -> NoReturn:
        next(each for each in operands if isinstance(each, Excerpt)).refuse()

    def _elements(self) -> Any:
        return self.whole._elements()

    def _printed(self, format_spec: str) -> Printed:
        printed: Printed = self.whole._printed(format_spec)
        return printed._replace(subscript=self.subscript)

    def __format__(self, format_spec: str) -> str:
        current_trace().findings.unprinted.pop(self.refusal[1], None)
        return super().__format__(format_spec)

    def __repr__(self) -> str:
        return f"part of a {self.whole!r} that cuts across lanes, and can only be printed"
