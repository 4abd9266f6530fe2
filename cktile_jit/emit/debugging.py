"""`print` and `assert`. They become calls of empty functions, which the simulator fills in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from cktile_jit.dtypes import bool_, register_bits
from cktile_jit.emit.control import is_conditional
from cktile_jit.emit.operators import FORMAT_MARK, Operand
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import Scalar, constant, truth
from cktile_jit.errors import TileError
from cktile_jit.module import ASSERT_SYMBOL, PRINT_SYMBOL, Printed

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def static_print(*values: Any, sep: str = " ") -> None:
    """Print once, while the kernel is compiled. A run-time value shows as its type."""
    parts = _parts(sep.join(map(str, values)))
    text = "".join(part if isinstance(part, str) else repr(part[0]) for part in parts)
    current_trace().findings.output.append(text)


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
        message.append(Printed(value.dtype, getattr(value, "distribution", None), format_spec))
        scalars += _elements(value)
    with current_trace().site(message=tuple(message)):
        for slot, scalar in enumerate(scalars or [constant(0, bool_)]):
            _hand_over(slot, scalar)


def assertion(condition: Any, message: Callable[[], Any] | None) -> None:
    """An `assert`. One that is certain to fail stops the compile; the simulator checks the rest."""
    holds = [truth(x) for x in _elements(condition)]
    if all(x is True for x in holds):
        return
    distribution = getattr(condition, "distribution", None)
    certain = not isinstance(condition, Operand) and not is_conditional()
    parts: list[str | Printed] = []
    quoted: list[list[Scalar]] = []
    for part in _parts(_text(message())) if message else ():
        if isinstance(part, str):
            parts.append(part)
        elif certain or getattr(part[0], "distribution", distribution) != distribution:
            parts.append(f"<{part[0]!r}>")
        else:  # Of a tile, the element that fails.
            parts.append(Printed(part[0].dtype, None, part[1]))
            quoted.append(_elements(part[0]))
    if certain:
        text = "".join(map(str, parts))
        raise TileError(f"assertion failed: {text}" if text else "assertion failed")
    with current_trace().site(message=tuple(parts), asserted=Printed(bool_, distribution)):
        for element, x in enumerate(holds):
            for slot, values in enumerate(quoted):
                if element < len(values):
                    _hand_over(slot, values[element])
            _call_hook(ASSERT_SYMBOL, x.ir if isinstance(x, Scalar) else constant(x, bool_).ir)


def raised(error: Any) -> Any:
    """What a `raise` raises. It happens at JIT time, which is right only if no GPU has a say."""
    if not any(region.kind == "if" for region in current_trace().regions):
        return error
    return TileError(
        f"{error!r} is raised under a run-time condition, so it would stop the compile whatever "
        "the condition; use `assert`, which the simulator checks"
    )


def _elements(value: Any) -> list[Any]:
    if isinstance(value, Scalar) or not isinstance(value, Operand):
        return [value]
    registers = value.registers  # type: ignore[attr-defined]
    return [registers.scalar(element) for element in range(len(registers))]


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


def _hand_over(slot: int, scalar: Scalar) -> None:
    builder = current_trace().builder
    bits = builder.bitcast(scalar.ir, ir.IntType(register_bits(scalar.dtype)))
    _call_hook(PRINT_SYMBOL, _I32(slot), builder.zext(bits, _I64))


def _call_hook(symbol: str, *operands: ir.Value) -> None:
    trace = current_trace()
    module = trace.function.module
    if symbol not in module.globals:
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        hook = ir.Function(module, kind, symbol)
        hook.linkage = "internal"
        hook.attributes.add("alwaysinline")
        ir.IRBuilder(hook.append_basic_block()).ret_void()
    trace.count_operation()
    trace.builder.call(module.globals[symbol], operands)
