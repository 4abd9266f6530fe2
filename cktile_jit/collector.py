"""Spares imports and staging the passes of Python's garbage collector."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 20


@contextmanager
def collecting_afterwards() -> Iterator[None]:
    """For work that keeps nearly all that it makes, which each pass would go through again."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # Modules stay for good. This moves them to the oldest generation without a look at them.
        if len(sys.modules) > modules + _MANY_MODULES and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
