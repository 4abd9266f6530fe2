"""Making syntax trees, and reading their scopes."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)

#: Nothing inside these belongs to the scope round them.
_LEAVES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Name, ast.Constant)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def hook(hooks: str, name: str, *arguments: ast.expr) -> ast.Call:
    """A call of a function of the module or class in the variable `hooks`."""
    return ast.Call(ast.Attribute(load(hooks), name, ast.Load()), [*arguments], [])


def define(name: str, parameters: Iterable[str], body: list[ast.stmt]) -> ast.FunctionDef:
    """A `def`. Parsing one keeps this apart from the fields that each Python adds to the node."""
    (node,) = ast.parse("def _(): pass").body
    assert isinstance(node, ast.FunctionDef)
    node.name, node.args, node.body = name, parameters_of(parameters), body
    return at(next((s for s in body if hasattr(s, "lineno")), node), node)


def parameters_of(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def lambda_of(body: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(parameters_of(parameters), body)


def at(source: Any, node: Node) -> Node:
    """Place `node` where `source` starts. Python blames a call on the line where its name ends."""
    line, column = source.lineno, source.col_offset
    vars(node).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
    return node


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All nodes of one scope, in no order."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _LEAVES):
            pending += ast.iter_child_nodes(node)


def assigned_in(nodes: Iterable[ast.AST]) -> list[str]:
    names: list[str | None] = []
    for node in walk_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.MatchAs | ast.MatchStar):
            names.append(node.name)
        elif isinstance(node, ast.MatchMapping):
            names.append(node.rest)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
    return [name for name in dict.fromkeys(names) if name]
