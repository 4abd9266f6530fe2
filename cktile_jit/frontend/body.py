"""Runs a kernel's body, and words whatever goes wrong in it."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from cktile_jit.emit.debugging import with_types
from cktile_jit.emit.operators import UNSTAGED_NUMBA_CALL
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import describe
from cktile_jit.errors import Location, TileError, kernel_boundary, kernel_locations
from cktile_jit.frontend.functions import TileFunction
from cktile_jit.frontend.labels import Unreachable
from cktile_jit.frontend.methods import watching_methods
from cktile_jit.heap.reach import roots_of

_NOT_DATA = (
    "An array has only `shape`, `strides`, `dtype`, `ndim` and `size`. To reach its elements, make "
    "a view and a window and call `load_tile`, or call `load_scalar`."
)


def run_body(body: TileFunction, arguments: list[Any], constants: Mapping[str, Any]) -> None:
    trace, code = current_trace(), body.__wrapped__.__code__
    try:
        staged = body.staged()
    except TileError as error:  # The rewriter's frames would bury a refusal of syntax.
        raise error.with_traceback(None) from error.__cause__
    try:
        roots = [*roots_of(body.__wrapped__), *constants.items()]
        with watching_methods(roots), suppress(Unreachable):  # The body may never end.
            result = _run(staged, arguments, constants)
            if result is not None:
                raise TileError(
                    f"a kernel returns nothing, but this one returns {describe(result)}; "
                    "store the result in an array",
                    [Location(code.co_filename, code.co_firstlineno)],
                )
            trace.builder.ret_void()
        for check in trace.findings.last_checks:
            check()
    finally:
        for line in trace.findings.output:
            print(line)


@kernel_boundary
def _run(body: Callable[..., Any], arguments: list[Any], constants: Mapping[str, Any]) -> Any:
    try:
        return body(*arguments, **constants)
    except TileError as error:
        error.message = with_types(error.message)
        # The message has the user's lines. The frames between them are of no help.
        raise error.with_traceback(None) from error.__cause__
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        where = kernel_locations(reversed(frames)) or None
        unbound = isinstance(error, NameError) and re.search(r"variable '(\w+)'", str(error))
        if unbound and unbound[1] in current_trace().conflicts:
            raise TileError(current_trace().conflicts[unbound[1]], where) from None
        if "not usable in pure-python" in str(error):
            raise TileError(UNSTAGED_NUMBA_CALL, where) from None
        if isinstance(error, RecursionError):
            message = "calls are inlined, so recursion must end at JIT time; write a loop"
            raise TileError(message, where) from None
        message = with_types(f"{type(error).__name__}: {error}")
        if re.search(r"'(Array|TensorView|TileWindow)'", message):
            message += f"\n{_NOT_DATA}"
        raise TileError(message, where) from error
