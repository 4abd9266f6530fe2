"""Takes a pattern apart into its structure, which is known at JIT time, and tests of values."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cktile_jit.syntax.nodes import hook, load
from cktile_jit.syntax.watch import tests_number_type


@dataclass
class Alternative:
    """A pattern with no `|`, no values, and only captures that no user can spell."""

    hooks: str
    tests: list[ast.expr] = field(default_factory=list)
    #: The user's names, each with the capture that it stands for.
    bindings: dict[str, str] = field(default_factory=dict)
    _captures: int = 0

    def structure(self, pattern: Any) -> ast.pattern:
        if _is_a_value(pattern) or tests_number_type(pattern):
            name = self._capture()
            self.tests.append(self._test(pattern, load(name)))
            inner = (
                [self.structure(x) for x in pattern.patterns] if tests_number_type(pattern) else []
            )
            return ast.MatchAs(inner[0] if inner else None, name)
        for attribute in ("name", "rest"):
            if own := getattr(pattern, attribute, None):
                self.bindings[own] = self._capture()
                setattr(pattern, attribute, self.bindings[own])
        for attribute in ("patterns", "kwd_patterns"):
            if hasattr(pattern, attribute):
                setattr(pattern, attribute, list(map(self.structure, getattr(pattern, attribute))))
        if getattr(pattern, "pattern", None):
            pattern.pattern = self.structure(pattern.pattern)
        return pattern

    def _capture(self) -> str:
        self._captures += 1
        return f"<capture {self._captures}>"

    def _test(self, pattern: Any, value: ast.expr) -> ast.expr:
        if isinstance(pattern, ast.MatchOr):
            return ast.BoolOp(ast.Or(), [self._test(x, value) for x in pattern.patterns])
        if isinstance(pattern, ast.MatchClass):
            return hook(self.hooks, "is_instance", value, pattern.cls)
        if isinstance(pattern, ast.MatchSingleton):
            return hook(self.hooks, "is_singleton", value, ast.Constant(pattern.value))
        return ast.Compare(value, [ast.Eq()], [pattern.value])


def _is_a_value(pattern: ast.AST) -> bool:
    if isinstance(pattern, ast.MatchOr):
        return all(map(_is_a_value, pattern.patterns))
    return isinstance(pattern, ast.MatchValue | ast.MatchSingleton)


def without_choices(pattern: Any) -> Iterator[Any]:
    """Copies of the pattern, one for each way through its `|`s, but for those among values."""
    if isinstance(pattern, ast.MatchOr) and not _is_a_value(pattern):
        yield from (way for each in pattern.patterns for way in without_choices(each))
        return
    inner = [x for x in ast.iter_child_nodes(pattern) if isinstance(x, ast.pattern)]
    for ways in itertools.product(*map(without_choices, inner)):
        chosen = {id(old): copy.deepcopy(new) for old, new in zip(inner, ways, strict=True)}
        yield copy.deepcopy(pattern, chosen)
