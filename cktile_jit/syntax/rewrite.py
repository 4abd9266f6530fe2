"""Rewrites a function so that its control flow calls `branches` and `loops`.

    if x > 0:             def <block 1>():
        y = x      ->         nonlocal y
                              y = x
                          <staging>.branch(x > 0, <block 1>, None)

All else is only watched, as in any helper, and Python runs it.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from cktile_jit.errors import Location, TileError
from cktile_jit.syntax.nodes import assigned_in, at, define, hook, lambda_of, load, walk_scope
from cktile_jit.syntax.patterns import Alternative, without_choices
from cktile_jit.syntax.watch import Watcher

#: The syntax that a kernel may use. These either do no control flow, or are rewritten below.
_STATEMENTS = """
    FunctionDef ClassDef Return Delete Assign AugAssign AnnAssign For While If Match Raise Assert
    Import ImportFrom Nonlocal Expr Pass Break Continue TypeAlias"""
_EXPRESSIONS = """
    BoolOp NamedExpr BinOp UnaryOp Lambda IfExp Dict Set ListComp SetComp DictComp GeneratorExp
    Compare Call FormattedValue JoinedStr Constant Attribute Subscript Starred Name List Tuple
    Slice"""
_ALLOWED = frozenset((_STATEMENTS + _EXPRESSIONS).split())
_COMPLAINTS: dict[tuple[type, ...], str] = {
    (ast.Try, ast.TryStar): "`try` (a GPU raises no exceptions); test with `if`",
    (ast.With, ast.AsyncWith): "`with`; put it round the launch, or in an unmarked helper",
    (ast.Global,): "`global`; pass the value in, and store results in an array",
    (ast.Yield, ast.YieldFrom): "`yield`; build a list, or use an unmarked generator",
    (ast.AsyncFunctionDef, ast.AsyncFor, ast.Await): "`async`; write a plain function",
}
_UNSUPPORTED = {kind: text for kinds, text in _COMPLAINTS.items() for kind in kinds}


class Rewriter(Watcher):
    hooks = "<staging>"

    def __init__(self, filename: str) -> None:
        super().__init__(filename)
        self._numbers = itertools.count(1)
        self._returns_by_jump = False

    def visit(self, node: ast.AST) -> Any:
        kind = type(node)
        if isinstance(node, ast.stmt | ast.expr) and kind.__name__ not in _ALLOWED:
            unknown = f"this syntax ({kind.__name__}); put it in an unmarked helper"
            self._refuse(node, _UNSUPPORTED.get(kind, unknown))
        return super().visit(node)

    def _refuse(self, node: Any, complaint: str) -> NoReturn:
        where = [Location(self._filename, node.lineno)]
        raise TileError(f"unsupported Python: a kernel cannot use {complaint}", where)

    # Functions

    def _function(self, node: ast.FunctionDef) -> ast.FunctionDef:
        scope = list(walk_scope(node.body))
        shared = [name for s in scope if isinstance(s, ast.Nonlocal) for name in s.names]
        parameters = [arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)]
        assigned = [name for name in assigned_in(node.body) if name not in shared]
        outside = self._returns_by_jump
        self._returns_by_jump = any(isinstance(s, ast.Return) and s not in node.body for s in scope)
        if self._returns_by_jump:
            block, name = self._block(node.body)
            own = ast.Constant((*parameters, *assigned))  # type: ignore[arg-type]
            body = [*block, ast.Return(hook(self.hooks, "returning", name, own))]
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

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
        return at(node, ast.Pass())

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.visit(
            at(node, ast.Assign([node.target], node.value) if node.value else ast.Pass())
        )

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        value = self.visit(node.value) if node.value else ast.Constant(None)
        if self._returns_by_jump:
            return self._statement(node, "jump", ast.Constant("return"), value)
        return at(node, ast.Return(value))

    # Statements

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        (then, then_name), (orelse, else_name) = self._block(node.body), self._block(node.orelse)
        return [
            *then,
            *orelse,
            self._statement(node, "branch", self._test(node.test), then_name, else_name),
        ]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        jumps = _jumps(node.body)
        bind = at(node.target, ast.Assign([node.target], at(node.target, load("<item>"))))
        body, body_name = self._block([bind, *node.body], "<item>")
        orelse, else_name = self._block(node.orelse)
        loop = self._statement(node, "for_", self.visit(node.iter), body_name, else_name, jumps)
        return [*body, *orelse, loop]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        jumps = _jumps(node.body)
        test: list[ast.stmt] = []
        test_name: ast.expr = ast.Constant(None)
        if not (isinstance(node.test, ast.Constant) and node.test.value):
            test, test_name = self._test_block(node.test)
        (body, body_name), (orelse, else_name) = self._block(node.body), self._block(node.orelse)
        return [
            *test,
            *body,
            *orelse,
            self._statement(node, "while_", test_name, body_name, else_name, jumps),
        ]

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        definitions: list[ast.stmt] = []

        def named(made: tuple[list[ast.stmt], ast.expr]) -> ast.expr:
            definitions.extend(made[0])
            return made[1]

        cases = []
        for case in node.cases:
            patterns = [named(self._pattern(way)) for way in without_choices(case.pattern)]
            guard = named(self._test_block(case.guard)) if case.guard else ast.Constant(None)
            parts = [ast.Tuple(patterns, ast.Load()), guard, named(self._block(case.body))]
            cases.append(ast.Tuple(parts, ast.Load()))
        return [*definitions, self._statement(node, "cases", self.visit(node.subject), *cases)]

    def _pattern(self, pattern: ast.pattern) -> tuple[list[ast.stmt], ast.expr]:
        way = Alternative(self.hooks)
        structure = way.structure(pattern)
        tests = ast.BoolOp(
            ast.And(),
            [*way.tests, ast.Constant(True), ast.Constant(True)][: max(len(way.tests), 2)],
        )
        bindings = [
            ast.Assign([ast.Name(x, ast.Store())], load(y)) for x, y in way.bindings.items()
        ]
        for inner in (x for made in (structure, tests, *bindings) for x in ast.walk(made)):
            at(pattern, inner)
        bind, bind_name = self._block(bindings)
        found = ast.Return(ast.Tuple([lambda_of(self._test(tests)), bind_name], ast.Load()))
        match = ast.Match(load("<subject>"), [ast.match_case(structure, None, [*bind, found])])
        return self._define([], [at(pattern, match)], "<subject>")

    def _test_block(self, test: ast.expr) -> tuple[list[ast.stmt], ast.expr]:
        return self._define(assigned_in([test]), [at(test, ast.Return(self._test(test)))])

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return self._statement(node, "jump", ast.Constant("break"))

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return self._statement(node, "jump", ast.Constant("continue"))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = self._deferred(node.msg) if node.msg else ast.Constant(None)
        test = self._test(node.test) if isinstance(node.test, ast.BoolOp) else self.visit(node.test)
        return self._statement(node, "assertion", test, message)

    def visit_Raise(self, node: ast.Raise) -> ast.Raise:
        self.generic_visit(node)
        node.exc = node.exc and self._hook(node, "raised", node.exc)
        return node

    # Expressions

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = self._deferred(node.body), self._deferred(node.orelse)
        return self._hook(node, "branch", self._test(node.test), *arms)

    def visit_BoolOp(self, node: ast.BoolOp, *, as_test: bool = False) -> ast.expr:
        for operand in node.values[1:]:
            self._refuse_assignment(operand)
        *operands, result = (self._test(x) if as_test else self.visit(x) for x in node.values)
        for operand in reversed(operands):
            name = "both" if isinstance(node.op, ast.And) else "either"
            result = self._hook(node, name, operand, lambda_of(result))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self._hook(node, "negation", self._test(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        (op, *others), (right, *_) = node.ops, node.comparators
        if isinstance(op, ast.In | ast.NotIn) and not others:
            found = self._hook(node, "contains", self.visit(node.left), self.visit(right))
            return found if isinstance(op, ast.In) else self._hook(node, "negation", found)
        if not others:
            return super().visit_Compare(node)
        a, b = at(node, load("a")), at(node, load("b"))
        links = [
            ast.Tuple(
                [
                    lambda_of(self.visit(at(node, ast.Compare(a, [op], [b]))), "a", "b"),
                    self._deferred(right),
                ],
                ast.Load(),
            )
            for op, right in zip(node.ops, node.comparators, strict=True)
        ]
        return self._hook(node, "chain", self.visit(node.left), *links)

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so its operands' types need not agree."""
        if isinstance(node, ast.BoolOp):
            return self.visit_BoolOp(node, as_test=True)
        return self._hook(node, "truth", self.visit(node))

    def _deferred(self, node: ast.expr) -> ast.expr:
        self._refuse_assignment(node)
        return lambda_of(self.visit(node))

    def _refuse_assignment(self, node: ast.expr) -> None:
        if assigned_in([node]):
            self._refuse(node, "`:=` in an operand that may be skipped; assign on a line before")

    # Blocks

    def _statement(self, source: ast.stmt, name: str, *arguments: ast.expr) -> ast.stmt:
        return at(source, ast.Expr(hook(self.hooks, name, *arguments)))

    def _statements(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        rewritten = (self.visit(statement) for statement in statements)
        return [
            s for result in rewritten for s in (result if isinstance(result, list) else [result])
        ]

    def _block(self, body: Sequence[ast.stmt], *parameters: str) -> tuple[list[ast.stmt], ast.expr]:
        """The definition of a function that runs `body`, and its name: None if it is empty."""
        if not body:
            return [], ast.Constant(None)
        return self._define(assigned_in(body), self._statements(body), *parameters)

    def _define(
        self, assigned: list[str], body: list[ast.stmt], *parameters: str
    ) -> tuple[list[ast.stmt], ast.expr]:
        name = f"<block {next(self._numbers)}>"
        shared: list[ast.stmt] = [ast.Nonlocal(assigned)] if assigned else []
        return [define(name, parameters, shared + body)], load(name)


def _jumps(body: Iterable[ast.AST]) -> ast.Constant:
    """Which jumps occur in a loop's body. An inner loop's are counted too, which does no harm."""
    kinds: dict[type, str] = {ast.Break: "break", ast.Continue: "continue", ast.Return: "return"}
    found = {kinds[type(node)] for node in walk_scope(body) if type(node) in kinds}
    return ast.Constant(tuple(sorted(found)))  # type: ignore[arg-type]
