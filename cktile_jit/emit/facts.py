"""What is known of a run-time integer at JIT time. It decides access widths and drops checks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cktile_jit.dtypes import DType, int32, int64, integer_range

_ANY_POWER_OF_TWO = 1 << 62
_HUGE = 1 << 128
#: A count that changes by at most a step in each pass takes a billion passes to get this far.
_ENDLESS, _STEP = 1 << 62, 1 << 32


class Facts(NamedTuple):
    """Bounds on an integer as if it never wrapped, and a power of two that divides it.

    The bounds hold for the machine's value only if they fit its type: see `in_type`. Bounds that
    don't fit still say that `block_id(0) * 128` is not negative unless it overflowed.
    """

    low: Any = -math.inf
    high: Any = math.inf
    multiple: int = 1

    @staticmethod
    def of(number: int) -> Facts:
        return Facts(number, number, number & -number or _ANY_POWER_OF_TWO)

    def fits(self, dtype: DType) -> bool:
        least, greatest = integer_range(dtype)
        return bool(least <= self.low and self.high <= greatest)

    def in_type(self, dtype: DType) -> Facts:
        """What holds for the value after it has wrapped to `dtype`."""
        return self if self.fits(dtype) else Facts(*integer_range(dtype), self.multiple)

    def union(self, other: Facts) -> Facts:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Facts(low, high, min(self.multiple, other.multiple))

    def within(self, low: Any, high: Any) -> Facts:
        """With these bounds known as well."""
        return Facts(max(self.low, low), min(self.high, high), self.multiple)

    def widened(self, other: Facts) -> Facts:
        """A union that stops growing after a few steps, as a loop needs. A flag stays in 0..1."""
        low, high, multiple = self.union(other)
        if low < self.low:
            low = 0 if low >= 0 else -_widened_bound(-self.low, -low)
        if high > self.high:
            high = 1 if high <= 1 else _widened_bound(self.high, high)
        return Facts(low, high, multiple)

    def plus(self, other: Facts) -> Facts:
        multiple = min(self.multiple, other.multiple)
        return Facts(self.low + other.low, self.high + other.high, multiple)

    def negated(self) -> Facts:
        return Facts(-self.high, -self.low, self.multiple)

    def times(self, other: Facts) -> Facts:
        corners = [a * b if a and b else 0 for a in self[:2] for b in other[:2]]
        multiple = min(self.multiple * other.multiple, _ANY_POWER_OF_TWO)
        low, high = min(corners), max(corners)
        # Repeated products would grow until Python could no longer add them to infinity.
        low = min(low, _HUGE) if low > -_HUGE else -math.inf
        high = max(high, -_HUGE) if high < _HUGE else math.inf
        return Facts(low, high, multiple)


UNKNOWN = Facts()


def _widened_bound(old: Any, new: Any) -> Any:
    if new <= _ENDLESS // 2:
        return _ENDLESS
    return old if old >= _ENDLESS and new - old <= _STEP else math.inf


def narrowest(*facts: Facts) -> DType:
    """The type in which Python's integers with these facts are held."""
    return int32 if all(each.fits(int32) for each in facts) else int64


def _quotient(a: Facts, b: Facts) -> Facts:
    if b.low == b.high > 0:
        multiple = a.multiple // b.low if a.multiple % b.low == 0 else 1
        return Facts(a.low // b.low, a.high // b.low, multiple)
    if b.low >= 0:
        return Facts(min(a.low, 0), max(a.high, 0))
    return Facts(min(a.low, -a.high), max(a.high, -a.low))


def _remainder(a: Facts, b: Facts) -> Facts:
    multiple = min(a.multiple, b.multiple)
    high = max(b.high - 1, 0) // multiple * multiple
    if b.low < 0:
        return Facts(b.low + 1, high, multiple)
    return Facts(0, min(high, a.high) if a.low >= 0 else high, multiple)


def _masked(a: Facts, b: Facts) -> Facts:
    multiple = max(a.multiple, b.multiple)
    highs = [side.high for side in (a, b) if side.low >= 0]
    return Facts(0, min(highs), multiple) if highs else _bits_of_either(a, b)


def _bits_of_either(a: Facts, b: Facts) -> Facts:
    multiple = min(a.multiple, b.multiple)
    reach = 1 << max(a.high, b.high, ~a.low, ~b.low).bit_length()
    return Facts(
        -reach if min(a.low, b.low) < 0 else 0, (reach - 1) // multiple * multiple, multiple
    )


def _shifted_left(a: Facts, b: Facts) -> Facts:
    if b.low < 0 or b.high >= 64:
        return Facts()
    return a.times(Facts(1 << b.low, 1 << b.high, 1 << b.low))


def _shifted_right(a: Facts, b: Facts) -> Facts:
    return _quotient(a, Facts.of(1 << b.low) if 0 <= b.low == b.high < 64 else Facts(1))


def _power(a: Facts, b: Facts) -> Facts:
    if b.low < 0 or b.high >= 64:
        return Facts()
    greatest = max(-a.low, a.high, 1) ** b.high
    return Facts(-greatest if a.low < 0 else 0, greatest)


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[[Facts, Facts], Facts]:
    return lambda a, b: Facts(pick(a.low, b.low), pick(a.high, b.high), min(a.multiple, b.multiple))


# These commute with wrapping, so they hold whether or not an operand has overflowed.
_MODULAR: dict[str, Callable[..., Facts]] = {
    "add": Facts.plus,
    "subtract": lambda a, b: a.plus(b.negated()),
    "negative": Facts.negated,
    "multiply": Facts.times,
    "where": lambda _, a, b: a.union(b),
}
_EXACT: dict[str, Callable[..., Facts]] = {
    "floor_divide": _quotient,
    "remainder": _remainder,
    "bitwise_and": _masked,
    "bitwise_or": _bits_of_either,
    "bitwise_xor": _bits_of_either,
    "invert": lambda a: Facts(~a.high, ~a.low),
    "left_shift": _shifted_left,
    "right_shift": _shifted_right,
    "power": _power,
    "minimum": _extreme(min),
    "maximum": _extreme(max),
    "absolute": lambda a: Facts(0, max(-a.low, a.high), a.multiple),
}


def result_facts(operation: str, dtype: DType, operands: list[Facts]) -> Facts:
    """What is known of the result of an operation on integers of `dtype`."""
    if operation in _MODULAR:
        return _MODULAR[operation](*operands)
    if operation in _EXACT:
        return _EXACT[operation](*(facts.in_type(dtype) for facts in operands))
    return Facts()


#: If a comparison holds, how far its first side is at most above, and at most below, the other.
_MARGINS = {
    "less": (-1, math.inf),
    "less_equal": (0, math.inf),
    "greater": (math.inf, -1),
    "greater_equal": (math.inf, 0),
    "equal": (0, 0),
    "not_equal": (math.inf, math.inf),
}
_OPPOSITES = {"less": "greater_equal", "greater": "less_equal", "equal": "not_equal"}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}


def bounds_implied(comparison: str, outcome: bool, a: Facts, b: Facts) -> tuple[Facts, Facts]:
    """What is known of both sides of a comparison that came out so."""
    above, below = _MARGINS[comparison if outcome else _OPPOSITES[comparison]]
    return a.within(b.low - below, b.high + above), b.within(a.low - above, a.high + below)
