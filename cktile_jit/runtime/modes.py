"""Whether this thread's launches are only to be compiled. Code far below `dry_run` must know."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

#: The `DryRun` that is under way, if one is.
current_dry_run: ContextVar[Any] = ContextVar("dry run", default=None)
