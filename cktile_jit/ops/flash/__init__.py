"""Attention. Read from the outside in.

Without options: call, tiles, kernel, parts. With them, and backward: passes, rules, then forward or
backward, and what those share: sequences, scoring, dropout, programs, statistics.
"""

from cktile_jit.ops.flash.call import attention

__all__ = ["attention"]
