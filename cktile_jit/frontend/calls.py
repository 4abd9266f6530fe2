"""What a kernel calls in place of each callable, and which ones it may not call."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from types import FunctionType, MethodType
from typing import Any

from cktile_jit.emit.control import is_conditional, loop_depth
from cktile_jit.emit.debugging import is_printed_at_run_time, kernel_print
from cktile_jit.emit.operators import Operand
from cktile_jit.emit.trace import current_trace, is_staging
from cktile_jit.emit.values import Scalar, call
from cktile_jit.errors import TileError, transparent
from cktile_jit.frontend import dropped, unknowns
from cktile_jit.frontend.branches import negation
from cktile_jit.frontend.builtins import REPLACEMENTS, if_run_time
from cktile_jit.heap.origins import has_fixed_code, is_fixed
from cktile_jit.numba_bridge.recognition import is_numba_function
from cktile_jit.syntax.recompile import watched


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: These go to their operands' own methods, which give Python's result or refuse.
_BUILTINS = _names("""
    abs all any ascii bin bool bytearray bytes callable chr classmethod complex delattr dict divmod
    enumerate filter float format frozenset getattr hasattr hash hex id int isinstance issubclass
    iter len list map max memoryview min next object oct open ord pow print property range repr
    reversed round set setattr slice sorted staticmethod str sum tuple type zip""")
#: These look at their caller's frame, and find there what they would in Python.
_IN_THE_FRAME = _names("breakpoint globals super")
#: These look at variables, of which a staged block has only those that it names.
_AT_VARIABLES = _names("dir locals vars")
#: Where a call gives the same each time, or only writes to the outside.
_REPEATABLE = _names("""
    abc array bisect builtins cmath collections contextlib contextvars copy dataclasses decimal enum
    fractions functools hashlib heapq importlib inspect io itertools json llvmlite logging math
    numba numbers numpy operator os pathlib posixpath pprint re statistics string struct sys
    textwrap threading torch traceback types typing warnings weakref""")
#: What only passes text on, and so may be given text with run-time values in it.
_PASS_TEXT = _names("append insert join format str repr dict setattr")
#: What compares or hashes its first argument.
_LOOK_UP = _names("add count discard get hash index pop remove setdefault")


def staged_callee(function: Any) -> Any:
    """What a kernel or a `@tile_function` calls."""
    if function is print:
        return kernel_print
    if is_numba_function(function):
        return partial(_call_numba, function)
    if _builtin_name(function) in _AT_VARIABLES:
        return lambda *args: function(*args) if args else _refuse_builtin(function)
    return _callee(function)


def watched_callee(function: Any) -> Any:
    """What an unmarked helper calls. With JIT-time arguments, that does what Python's does."""
    if not is_staging() or _builtin_name(function) in _AT_VARIABLES:
        return function
    if function is print:
        return lambda *args, **named: (kernel_print if is_printed_at_run_time(args) else print)(
            *args, **named
        )
    if is_numba_function(function):
        return if_run_time(function, partial(_call_numba, function))
    return _callee(function)


def _callee(function: Any) -> Any:
    if (replacement := REPLACEMENTS.get(id(function))) is not None:
        return partial(_call_library, function, replacement)
    kind = type(function)
    if kind is FunctionType and not has_fixed_code(function):
        return watched(function, Watching)
    if kind is MethodType and not is_fixed(function.__func__):
        return MethodType(_callee(function.__func__), function.__self__)
    if kind is partial:
        return partial(_callee(function.func), *function.args, **function.keywords)
    is_class = kind.__call__ is type.__call__
    if is_class and function.__new__ is object.__new__ and not has_fixed_code(function):
        return partial(_construct, function)
    if function is suppress:
        return _suppressing
    if not has_fixed_code(kind) and type(kind.__call__) is FunctionType:
        return MethodType(_callee(kind.__call__), function)
    home = _home(function)
    if (name := _builtin_name(function)) and name not in _BUILTINS:
        is_error = isinstance(function, type) and issubclass(function, BaseException)
        return function if is_error or name in _IN_THE_FRAME else _refuse_builtin(function)
    package = home.partition(".")[0].lstrip("_")
    if package not in sys.stdlib_module_names and package not in _REPEATABLE:
        return function
    if not _is_repeatable(function, package, home) and (
        loop_depth() or (package == "io" and is_conditional())
    ):
        raise TileError(
            f"`{function.__name__}` of `{home}` would be called once, at JIT time, and not as "
            "often as this run-time code runs; call it beforehand, or loop over `static_range`"
        )
    # Logging and warnings name their caller.
    return (
        function
        if package in ("logging", "warnings", "sys", "inspect")
        else partial(_call_library, function, function)
    )


def _is_repeatable(function: Any, package: str, home: str) -> bool:
    name = str(getattr(function, "__name__", ""))
    draws = package in ("numpy", "torch") and "rand" in home + name
    return package in _REPEATABLE and not draws and not (package == "io" and name[:4] == "read")


def _home(function: Any) -> str:
    """The module of a callable; for a method that is written in C, its class's."""
    owner = getattr(function, "__self__", function)
    return str(getattr(function, "__module__", None) or type(owner).__module__)


def _builtin_name(function: Any) -> str | None:
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) and vars(builtins).get(name) is function else None


def _refuse_builtin(function: Any) -> Any:
    raise TileError(
        f"unsupported Python: a kernel cannot call `{function.__name__}`; name the values that it "
        "needs, or call it outside the kernel and pass the result in"
    )


@transparent
def _call_library(original: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
    name = getattr(original, "__name__", "")
    if name in _LOOK_UP and arguments:
        unknowns.compared(arguments[0])
    elif name not in _PASS_TEXT and original not in (isinstance, type, id):
        for argument in (getattr(original, "__self__", None), *arguments):
            unknowns.used(argument)
    if arguments and (original is map or original is filter or original is reduce):
        arguments = (arguments[0] and watched_callee(arguments[0]), *arguments[1:])
    return function(*arguments, **named)


def _construct(kind: type, /, *arguments: Any, **named: Any) -> Any:
    if type(initialise := kind.__init__) is not FunctionType:  # type: ignore[misc]
        return kind(*arguments, **named)
    instance: Any = object.__new__(kind)
    _callee(initialise)(instance, *arguments, **named)
    return instance


def _call_numba(function: Any, *arguments: Any, **named: Any) -> Any:
    if named:
        raise TileError(f"pass {', '.join(named)} by position: this is a Numba function")
    if any(isinstance(x, Operand) and not isinstance(x, Scalar) for x in arguments):
        raise TileError("a Numba function takes scalars; apply it to a tile with `sweep_tile`")
    raises = f"{function.__name__} would raise an exception, as for a `range` of step 0"
    with current_trace().site(message=(raises,)):
        return call(function, *arguments)


@contextmanager
def _trying(handled: Callable[[], tuple[Any, ...]]) -> Iterator[None]:
    """Surrounds a helper's `try`."""
    before = current_trace().findings.operations if is_staging() else None
    yield
    has_emitted = before is not None and current_trace().findings.operations != before
    if has_emitted and any(issubclass(x, handled()) for x in (ZeroDivisionError, ValueError)):
        raise TileError(
            "this `try` is round run-time values, whose arithmetic raises nothing on a GPU; "
            "test them with `if` in a `@tile_function`, or choose with `where`"
        )


@contextmanager
def _suppressing(*handled: type[BaseException]) -> Iterator[None]:
    with _trying(lambda: handled), suppress(*handled):
        yield


class Watching:
    """What the code of an unmarked helper calls."""

    callee = watched_callee
    used, compared, matched = unknowns.used, unknowns.compared, unknowns.matched
    identical, negation = unknowns.identical, negation
    tally, dropped, updated = dropped.tally, dropped.dropped, dropped.updated
    trying = _trying
