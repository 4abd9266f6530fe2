"""`where(n > 0, x // n, 0)` divides whatever `n` is, so the simulator must not object to that."""

from __future__ import annotations

from cktile_jit.emit.operators import Operand
from cktile_jit.emit.trace import Findings
from cktile_jit.passes.graph import sources


def waive_checks(findings: Findings) -> None:
    """Remove the checks of values that go into what a `where` chooses between."""
    if not findings.waivable:
        return
    choices = [
        x for choice in findings.choices if isinstance(choice, Operand) for x in choice._values()
    ]
    chosen = set(map(id, sources(choices)))
    for check, value in findings.waivable:
        if not chosen.isdisjoint(map(id, value._values())):
            check.parent.instructions.remove(check)
