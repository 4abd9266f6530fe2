"""A call that `torch.compile` keeps out of. It imports torch, so it is loaded only from there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

_WITH_ITS_CALLEES = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)


@torch.compiler.disable
def call(function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    # After a graph break the function would be compiled by itself, anew for each kernel and shape.
    set_code_exec_strategy(function.__code__, _WITH_ITS_CALLEES)
    return function(*args, **named)
