"""Finds the definition that a function's code was compiled from, and makes sure that it was."""

from __future__ import annotations
import __future__

import ast
import dis
import linecache
import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from cktile_jit.errors import Location, TileError

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

#: How a call is compiled depends on whether an `import` was compiled along with it.
_CALLING = frozenset({"PUSH_NULL", "PRECALL", "CALL", "KW_NAMES", "EXTENDED_ARG", "NOP"})
_WITH_AN_OPERAND = re.compile("CONST|INT$|GLOBAL|DEREF|NAME|ATTR|METHOD|BINARY_OP|COMPARE_OP")


class Source(NamedTuple):
    """The text of a file or a cell."""

    text: str
    #: Whether an import hook may have added to the code, as pytest's does to each `assert`.
    is_hooked: bool = False


def read_source(function: FunctionType) -> Source:
    filename, namespace = function.__code__.co_filename, function.__globals__
    linecache.checkcache(filename)
    is_hooked = type(namespace.get("__loader__")) not in (SourceFileLoader, type(None), type)
    return Source(
        "".join(linecache.getlines(filename, namespace)).removeprefix("\ufeff"), is_hooked
    )


def future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def definition_of(code: CodeType, source: Source) -> tuple[Definition, str | None]:
    """A tree of the caller's own, and the name of the class that it is in."""
    where = [Location(code.co_filename, code.co_firstlineno)]
    if not source.text:
        raise TileError(
            f"Python has kept no source for `{code.co_name}`, and staging needs it; define it in "
            "a file, a notebook or IPython, and not with `exec`, `-c`, `%%time` or at `>>>`",
            where,
        )
    found = _find(code, source.text) if _compiles_to(source, code) else None
    if found is None:
        raise TileError(
            f"the text of {code.co_filename} is not what `{code.co_name}` was compiled from, and "
            "staging needs its source. If the file was edited after its import, reload the module",
            where,
        )
    return found


def _compiles_to(source: Source, code: CodeType) -> bool:
    codes = _compiled(source.text, future_flags(code)).get((code.co_name, code.co_firstlineno), ())
    if code in codes:
        return True
    meaning = list(_meaning(code))
    if not source.is_hooked:
        return any(list(_meaning(each)) == meaning for each in codes)
    return any({x for x in _meaning(each) if x[-1]} <= set(meaning) for each in codes)


@lru_cache(maxsize=32)
def _compiled(text: str, flags: int) -> dict[tuple[str, int], list[CodeType]]:
    """The text's functions, by name and line."""
    found: dict[tuple[str, int], list[CodeType]] = {}
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError):
        module = compile(
            text, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True
        )
        for code in codes_in(module):
            found.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    return found


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _meaning(code: CodeType) -> Iterator[tuple[Any, str | None, str | None]]:
    """Each instruction's place in the text, and its name, constant or operator; or else itself."""
    for step in (step for inner in codes_in(code) for step in dis.get_instructions(inner)):
        operand = None if isinstance(step.argval, CodeType) else step.argval
        if "FAST" in step.opname:  # Python 3.13 fuses two on a line, and keeps the first's place.
            names = operand if isinstance(operand, tuple) else (operand,)
            yield from ((step.positions and step.positions.lineno, None, name) for name in names)
        elif operand is not None and _WITH_AN_OPERAND.search(step.opname):
            yield (
                step.positions,
                None,
                repr(sorted(operand, key=repr) if isinstance(operand, frozenset) else operand),
            )
        elif step.opname not in _CALLING:
            yield step.positions, f"{step.opname}{step.opname.endswith('_OP') and step.arg}", None


def _nodes_round(
    node: ast.AST, line: int, within: str | None = None
) -> Iterator[tuple[ast.AST, str | None]]:
    """The nodes that may span a line, each before those inside it, and with its class's name."""
    for child in ast.iter_child_nodes(node):
        first = min(getattr(x, "lineno", 0) for x in (child, *getattr(child, "decorator_list", ())))
        if first <= line <= getattr(child, "end_lineno", line):
            yield child, within
            yield from _nodes_round(
                child, line, child.name if isinstance(child, ast.ClassDef) else within
            )


_parsed = lru_cache(maxsize=32)(ast.parse)


def _find(code: CodeType, text: str) -> tuple[Definition, str | None] | None:
    lambdas = []
    for node, within in _nodes_round(_parsed(text), code.co_firstlineno):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            if min(x.lineno for x in (node, *node.decorator_list)) == code.co_firstlineno:
                return _copied(node), within
        elif isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            lambdas.append((node, within))
    # Of the lambdas that start on one line, it is the innermost whose body holds all its code.
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]
    for node, within in reversed(lambdas):
        body = node.body
        first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        if code.co_name == "<lambda>" and first <= max(starts, default=first) < last:
            return _copied(node), within
    return None


def _copied(node: Definition) -> Any:
    return pickle.loads(pickle.dumps(node))  # `deepcopy` takes five times as long.
