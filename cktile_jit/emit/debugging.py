"""`print`, `assert` and `raise` in a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from cktile_jit.dtypes import bool_
from cktile_jit.emit.control import is_conditional
from cktile_jit.emit.operators import FORMAT_MARK, Operand
from cktile_jit.emit.simulator_calls import hand_over, require
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import Scalar, constant
from cktile_jit.errors import TileError, transparent
from cktile_jit.module import Printed


def static_print(*values: Any, sep: str = " ") -> None:
    """Print once, while the kernel is compiled. A run-time value shows as its type.

    Python's own `print` and `assert` run in the simulator, and cost nothing on a GPU. `print` shows
    a scalar once if the block's threads agree on it, and otherwise by thread. It shows a whole
    tile, or any part such as `tile[3, 5]`, and always ends its line. A kernel that prints is
    simulated on one core. An assertion's message may quote scalars, and tiles that are distributed
    as its condition is, which show the element that failed.
    """
    current_trace().findings.output.append(with_types(sep.join(map(str, values))))


def with_types(text: str) -> str:
    """The text, with each run-time value that was formatted into it shown as its type."""
    return "".join(part if isinstance(part, str) else repr(part[0]) for part in _parts(text))


def is_printed_at_run_time(values: tuple[Any, ...]) -> bool:
    return any(FORMAT_MARK in _text(value) for value in values)


def note_fallback(reason: str) -> None:
    """Say in the kernel's report that it takes a slower way here, and why."""
    current_trace().note_fallback(str(reason))


def kernel_print(*values: Any, sep: str = " ", end: str = "", flush: bool = False) -> None:
    """Python's `print` in a kernel: the simulator prints a line, and a GPU does nothing."""
    message: list[str | Printed] = []
    scalars: list[Scalar] = []
    for part in _parts(sep.join(map(_text, values)) + end.removesuffix("\n")):
        if isinstance(part, str):
            message.append(part)
            continue
        value, format_spec = part
        message.append(value._printed(format_spec))
        scalars += value._elements()
    with current_trace().site(message=tuple(message)):
        for slot, scalar in enumerate(scalars or [constant(0, bool_)]):
            hand_over(slot, scalar)


def assertion(condition: Any, message: Callable[[], Any] | None) -> None:
    """An `assert`. One that is certain to fail stops the compile; the simulator checks the rest."""
    if not isinstance(condition, Operand) and condition:
        return
    certain = not isinstance(condition, Operand) and not is_conditional()
    distribution = getattr(condition, "distribution", None)

    def quotable(value: Any) -> bool:
        shown = value._printed("")
        return not certain and not shown.subscript and shown.distribution in (None, distribution)

    parts = [
        part if isinstance(part, str) or quotable(part[0]) else f"<{part[0]!r}>"
        for part in (_parts(_text(message())) if message else ())
    ]
    if certain:
        text = "".join(map(str, parts))
        raise TileError(f"assertion failed: {text}" if text else "assertion failed")
    holds = condition if isinstance(condition, Operand) else constant(False, bool_)
    require(holds if holds.dtype == bool_ else holds != 0, *parts)


def raised(error: Any) -> Any:
    """What a `raise` raises. It happens at JIT time, which is right only if no GPU has a say."""
    if not any(region.kind == "if" for region in current_trace().regions):
        return error
    return TileError(
        f"{error!r} is raised under a run-time condition, so it would stop the compile whatever "
        "the condition; use `assert`, which the simulator checks"
    )


@transparent
def _text(value: Any) -> str:
    """`str(value)`, with marks for the run-time values in it."""
    if type(value) not in (tuple, list):
        return format(value) if isinstance(value, Operand) else str(value)
    items = ", ".join(repr(item) if isinstance(item, str) else _text(item) for item in value)
    return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"


def _parts(text: str) -> Iterator[str | tuple[Any, str]]:
    for position, part in enumerate(text.split(FORMAT_MARK)):
        if part:
            yield current_trace().formatted[int(part)] if position % 2 else part
