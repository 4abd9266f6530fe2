"""Rewrites a function so that its control flow calls `branches` and `loops`.

    if x > 0:             def <block 1>():
        y = x      ->         nonlocal y
                              y = x
                          <staging>.branch(x > 0, <block 1>, None)

Everything else stays as it is, lines and columns included, and Python runs it.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from cktile_jit.errors import Location, TileError

#: The free variable through which rewritten code finds its helpers. No user can spell it.
HELPERS = "<staging>"

Node = TypeVar("Node", bound=ast.AST)

#: Nothing inside these belongs to the scope round them.
_LEAVES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Name, ast.Constant)
_COMPLAINTS: dict[tuple[type, ...], str] = {
    (ast.Try, ast.TryStar): "`try` (a GPU raises no exceptions); test with `if`",
    (ast.With, ast.AsyncWith): "`with`; put it round the launch, or in an unmarked helper",
    (ast.Global,): "`global`; pass the value in, and store results in an array",
    (ast.Yield, ast.YieldFrom): "`yield`; build a list, or use an unmarked generator",
    (ast.AsyncFunctionDef, ast.AsyncFor, ast.Await): "`async`; write a plain function",
}
_UNSUPPORTED = {kind: text for kinds, text in _COMPLAINTS.items() for kind in kinds}


class Rewriter(ast.NodeTransformer):
    def __init__(self, filename: str) -> None:
        self._filename = filename
        self._numbers = itertools.count(1)
        self._returns_by_jump = False

    def visit(self, node: ast.AST) -> Any:
        if type(node) in _UNSUPPORTED:
            self._refuse(node, _UNSUPPORTED[type(node)])
        return super().visit(node)

    def _refuse(self, node: Any, complaint: str) -> NoReturn:
        where = [Location(self._filename, node.lineno)]
        raise TileError(f"unsupported Python: a kernel cannot use {complaint}", where)

    # Functions

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        shared = [n for s in _walk(node.body) if isinstance(s, ast.Nonlocal) for n in s.names]
        parameters = [arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)]
        assigned = [name for name in _assigned(node.body) if name not in shared]
        nested = (inner for outer in node.body for inner in _walk([outer]) if inner is not outer)
        outside = self._returns_by_jump
        self._returns_by_jump = any(isinstance(inner, ast.Return) for inner in nested)
        if self._returns_by_jump:
            block, name = self._block(node.body)
            own = ast.Constant((*parameters, *assigned))  # type: ignore[arg-type]
            body = [*block, ast.Return(_helper("returning", name, own))]
        else:
            body = self._statements(node.body)
        self._returns_by_jump = outside
        # An annotation makes a name local without binding it, so that blocks can share it.
        head: list[ast.stmt] = [ast.Nonlocal(shared)] if shared else []
        head += [
            ast.AnnAssign(ast.Name(n, ast.Store()), ast.Constant(None), simple=1) for n in assigned
        ]
        node.args, node.body = self.visit(node.args), head + body
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.ClassDef:
        return node

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
        return _at(node, ast.Pass())

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.visit(
            _at(node, ast.Assign([node.target], node.value) if node.value else ast.Pass())
        )

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        value = self.visit(node.value) if node.value else ast.Constant(None)
        if self._returns_by_jump:
            return _statement(node, "jump", ast.Constant("return"), value)
        return _at(node, ast.Return(value))

    # Statements

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        (then, then_name), (orelse, else_name) = self._block(node.body), self._block(node.orelse)
        return [
            *then,
            *orelse,
            _statement(node, "branch", self._test(node.test), then_name, else_name),
        ]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        jumps = _jumps(node.body)
        bind = _at(node.target, ast.Assign([node.target], ast.Name("<item>", ast.Load())))
        body, body_name = self._block([bind, *node.body], "<item>")
        orelse, else_name = self._block(node.orelse)
        loop = _statement(node, "for_", self.visit(node.iter), body_name, else_name, jumps)
        return [*body, *orelse, loop]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        jumps = _jumps(node.body)
        test: list[ast.stmt] = []
        test_name: ast.expr = ast.Constant(None)
        if not (isinstance(node.test, ast.Constant) and node.test.value):
            names = _assigned([node.test])
            test, test_name = self._define(names, [_at(node, ast.Return(self._test(node.test)))])
        (body, body_name), (orelse, else_name) = self._block(node.body), self._block(node.orelse)
        return [
            *test,
            *body,
            *orelse,
            _statement(node, "while_", test_name, body_name, else_name, jumps),
        ]

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return _statement(node, "jump", ast.Constant("break"))

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return _statement(node, "jump", ast.Constant("continue"))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = self._deferred(node.msg) if node.msg else ast.Constant(None)
        test = self._test(node.test) if isinstance(node.test, ast.BoolOp) else self.visit(node.test)
        return _statement(node, "assertion", test, message)

    def visit_Raise(self, node: ast.Raise) -> ast.Raise:
        self.generic_visit(node)
        node.exc = node.exc and _at(node, _helper("raised", node.exc))
        return node

    # Expressions

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = _at(node.func, _helper("staged_callee", node.func))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = self._deferred(node.body), self._deferred(node.orelse)
        return _at(node, _helper("branch", self._test(node.test), *arms))

    def visit_BoolOp(self, node: ast.BoolOp, *, as_test: bool = False) -> ast.expr:
        for operand in node.values[1:]:
            self._refuse_assignment(operand)
        *operands, result = (self._test(x) if as_test else self.visit(x) for x in node.values)
        for operand in reversed(operands):
            name = "both" if isinstance(node.op, ast.And) else "either"
            result = _at(node, _helper(name, operand, _lambda(result)))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return _at(node, _helper("negation", self._test(node.operand)))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        left = self.visit(node.left)
        if len(node.ops) == 1:
            return _at(node, _compare(left, node.ops[0], self.visit(node.comparators[0])))
        a, b = ast.Name("a", ast.Load()), ast.Name("b", ast.Load())
        links = [
            ast.Tuple([_lambda(_compare(a, op, b), "a", "b"), self._deferred(right)], ast.Load())
            for op, right in zip(node.ops, node.comparators, strict=True)
        ]
        return _at(node, _helper("chain", left, *links))

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so its operands' types need not agree."""
        if isinstance(node, ast.BoolOp):
            return self.visit_BoolOp(node, as_test=True)
        return _at(node, _helper("truth", self.visit(node)))

    def _deferred(self, node: ast.expr) -> ast.expr:
        self._refuse_assignment(node)
        return _lambda(self.visit(node))

    def _refuse_assignment(self, node: ast.expr) -> None:
        if _assigned([node]):
            self._refuse(node, "`:=` in an operand that may be skipped; assign on a line before")

    # Blocks

    def _statements(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        rewritten = (self.visit(statement) for statement in statements)
        return [
            s for result in rewritten for s in (result if isinstance(result, list) else [result])
        ]

    def _block(self, body: Sequence[ast.stmt], *parameters: str) -> tuple[list[ast.stmt], ast.expr]:
        """The definition of a function that runs `body`, and its name: None if it is empty."""
        if not body:
            return [], ast.Constant(None)
        return self._define(_assigned(body), self._statements(body), *parameters)

    def _define(
        self, assigned: list[str], body: list[ast.stmt], *parameters: str
    ) -> tuple[list[ast.stmt], ast.expr]:
        name = f"<block {next(self._numbers)}>"
        shared: list[ast.stmt] = [ast.Nonlocal(assigned)] if assigned else []
        return [define(name, parameters, shared + body)], ast.Name(name, ast.Load())


def define(name: str, parameters: Iterable[str], body: list[ast.stmt]) -> ast.FunctionDef:
    """A `def`. Parsing one keeps this apart from the fields that each Python adds to the node."""
    (node,) = ast.parse("def _(): pass").body
    assert isinstance(node, ast.FunctionDef)
    node.name, node.args, node.body = name, _parameters(parameters), body
    return _at(next((s for s in body if hasattr(s, "lineno")), node), node)


def _parameters(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _lambda(body: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(_parameters(parameters), body)


def _helper(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(
        ast.Attribute(ast.Name(HELPERS, ast.Load()), name, ast.Load()), [*arguments], []
    )


def _statement(source: ast.stmt, name: str, *arguments: ast.expr) -> ast.stmt:
    return _at(source, ast.Expr(_helper(name, *arguments)))


def _compare(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if not isinstance(op, ast.In | ast.NotIn | ast.Is | ast.IsNot):
        return ast.Compare(left, [op], [right])
    found = _helper("contains" if isinstance(op, ast.In | ast.NotIn) else "identical", left, right)
    return found if isinstance(op, ast.In | ast.Is) else _helper("negation", found)


def _at(source: Any, node: Node) -> Node:
    """Place `node` where `source` starts. Python blames a call on the line where its name ends."""
    line, column = source.lineno, source.col_offset
    vars(node).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
    return node


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All nodes of one scope, in no order."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _LEAVES):
            pending += ast.iter_child_nodes(node)


def _assigned(nodes: Iterable[ast.AST]) -> list[str]:
    names: list[str | None] = []
    for node in _walk(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.MatchAs | ast.MatchStar):
            names.append(node.name)
        elif isinstance(node, ast.MatchMapping):
            names.append(node.rest)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
    return [name for name in dict.fromkeys(names) if name]


def _jumps(body: Iterable[ast.AST]) -> ast.Constant:
    """Which jumps occur in a loop's body. An inner loop's are counted too, which does no harm."""
    kinds: dict[type, str] = {ast.Break: "break", ast.Continue: "continue", ast.Return: "return"}
    found = {kinds[type(node)] for node in _walk(body) if type(node) in kinds}
    return ast.Constant(tuple(sorted(found)))  # type: ignore[arg-type]
