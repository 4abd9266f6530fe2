"""What stands in a backward pass for a gradient that no kernel gives. It imports torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from cktile_jit.errors import TileError


def _refuse(grad: Any, message: str) -> Any:
    raise TileError(message)


# An operator, so that it raises when a backward pass runs, and not when one is compiled.
_refusal = torch.library.custom_op(
    "cktile_jit::no_gradient",
    _refuse,
    mutates_args=(),
    schema="(Tensor grad, str message) -> Tensor",
)
_refusal.register_fake(lambda grad, message: grad.new_empty(()))


def outlines(args: Sequence[Any]) -> list[Any]:
    """What `no_gradients` needs to know of a call's arguments. It keeps no tensor alive."""
    return [
        (arg.shape, arg.dtype) if getattr(arg, "requires_grad", False) else None for arg in args
    ]


def no_gradients(grad: Any, wanted: Sequence[Any], what: str) -> list[Any]:
    """Gradients for arguments with these `outlines`, whose computation raises a `TileError`."""
    message = (
        f"{what} has no gradient, but the backward pass needs one. `.detach()` its arguments or "
        "its result, or give it a backward with `torch.autograd.Function`"
    )
    refusal = _refusal(grad.detach(), message)
    return [outline and refusal.to(outline[1]).expand(outline[0]) for outline in wanted]
