"""Attention. Read from the outside in.

Without options: call, tiles, kernel. With them, and backward: passes, rules, then forward or
backward, and what those share: sequences, scoring, dropout, programs, statistics. Both ways use
sizes and parts.
"""

from cktile_jit.ops.flash.call import attention

__all__ = ["attention"]
