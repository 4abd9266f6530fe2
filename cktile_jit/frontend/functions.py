"""`@tile_function`: finds a function's source, and compiles it again with staged control flow."""

from __future__ import annotations
import __future__

import ast
import linecache
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, update_wrapper
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar, cast

from cktile_jit.emit.trace import is_staging
from cktile_jit.errors import Location, TileError
from cktile_jit.frontend import helpers
from cktile_jit.frontend.rewrite import HELPERS, Rewriter, define

Function = TypeVar("Function", bound=Callable[..., Any])

_helpers = CellType(helpers)


class TileFunction:
    """A function whose control flow may depend on run-time values."""

    __wrapped__: Any

    def __init__(self, function: Any) -> None:
        if not isinstance(function, FunctionType):
            raise TileError(f"expected a plain Python function, but this is {function!r}")
        update_wrapper(self, function)
        # Read now: by the first launch, the file may have been edited.
        filename = function.__code__.co_filename
        linecache.checkcache(filename)
        self._lines = linecache.getlines(filename, function.__globals__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        return (self.staged() if is_staging() else function)(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if another process could import it; otherwise by value, with its source."""
        function = self.__wrapped__
        module = sys.modules.get(function.__module__)
        if hasattr(module, "__file__") and getattr(module, function.__qualname__, None) is self:
            return function.__qualname__
        return TileFunction, (function,), {"_lines": self._lines}

    def staged(self) -> FunctionType:
        """The rewritten function. It shares the original's globals, cells and defaults."""
        original, code = self.__wrapped__, self._code
        cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
        closure = tuple(cells.get(name, _helpers) for name in code.co_freevars)
        function = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
        function.__kwdefaults__ = original.__kwdefaults__
        return function

    @cached_property
    def _code(self) -> CodeType:
        code = self.__wrapped__.__code__
        if HELPERS in code.co_freevars:  # It was defined inside a kernel, and rewritten with it.
            return code
        return _rewritten(code, code.co_filename, "".join(self._lines))


def tile_function(function: Function) -> Function:
    """Mark a helper that branches or loops on run-time values. It is inlined where it is called.

    Helpers that only compute need no mark. Outside a kernel, the function runs as plain Python.
    """
    return cast(
        Function, function if isinstance(function, TileFunction) else TileFunction(function)
    )


@lru_cache(maxsize=1024)
def _rewritten(code: CodeType, filename: str, source: str) -> CodeType:
    found = _definition(code, source)
    if found is None:
        raise TileError(
            f"Python has kept no source for `{code.co_name}`, and staging needs it; "
            "define it in a file, a notebook or IPython, and not with `exec`, `-c` or at `>>>`",
            [Location(filename, code.co_firstlineno)],
        )
    rewriter = Rewriter(filename)
    if isinstance(found, ast.Lambda):
        body: list[ast.stmt] = [ast.copy_location(ast.Return(found.body), found.body)]
    else:
        body = found.body
    if isinstance(found, ast.AsyncFunctionDef):
        rewriter.visit(found)
    function = ast.copy_location(define("<function>", (), body), found)
    function.args = found.args
    # The outer function is never run. It makes the same names free as were in the original.
    outer = define("<scope>", (HELPERS, *code.co_freevars), [rewriter.visit(function)])
    module = ast.fix_missing_locations(ast.Module([outer], []))
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(module, filename, "exec", flags, dont_inherit=True)
    for name in ("<scope>", "<function>"):
        (compiled,) = (c for c in compiled.co_consts if getattr(c, "co_name", None) == name)
    return compiled.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _nodes_round(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The nodes that may span a line, each before those inside it."""
    for child in ast.iter_child_nodes(node):
        first = min(getattr(x, "lineno", 0) for x in (child, *getattr(child, "decorator_list", ())))
        if first <= line <= getattr(child, "end_lineno", line):
            yield child
            yield from _nodes_round(child, line)


def _definition(
    code: CodeType, source: str
) -> ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | None:
    """The node that `code` was compiled from."""
    lambdas = []
    for node in _nodes_round(ast.parse(source), code.co_firstlineno):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            if min(x.lineno for x in (node, *node.decorator_list)) == code.co_firstlineno:
                return node
        elif isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            lambdas.append(node)
    # Of the lambdas that start on one line, it is the innermost whose body holds all its code.
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]
    for node in reversed(lambdas):
        body = node.body
        first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        if code.co_name == "<lambda>" and first <= max(starts, default=first) < last:
            return node
    return None
