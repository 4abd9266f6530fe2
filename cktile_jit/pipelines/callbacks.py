"""Users' functions of a tile, which may ask for its place by the name of a parameter."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def asks_for(function: Callable[..., Any], name: str) -> bool:
    """Whether the function has a parameter of this name."""
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # It has no signature, as a ufunc may not.
        return False
