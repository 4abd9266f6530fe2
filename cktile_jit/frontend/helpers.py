"""What rewritten code calls."""

from cktile_jit.emit.debugging import assertion, raised
from cktile_jit.emit.values import truth
from cktile_jit.frontend.branches import (
    both,
    branch,
    chain,
    contains,
    either,
    identical,
    negation,
    returning,
)
from cktile_jit.frontend.builtins import staged_callee
from cktile_jit.frontend.labels import jump
from cktile_jit.frontend.loops import for_, while_

__all__ = [
    "assertion",
    "both",
    "branch",
    "chain",
    "contains",
    "either",
    "for_",
    "identical",
    "jump",
    "negation",
    "raised",
    "returning",
    "staged_callee",
    "truth",
    "while_",
]
