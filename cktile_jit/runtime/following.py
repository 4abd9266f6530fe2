"""Whether torch is following a call, to compile it or for its gradient. None of this imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from cktile_jit.errors import TileError
from cktile_jit.runtime.guards import Guards

_UNFOLLOWED = (
    "{} works with `backward`, `torch.compile` and `torch.export`, but not in forward mode, or "
    "under `torch.func` or `torch.jit.trace`; call it outside those, or from a "
    "`torch.autograd.Function` that has the rules they need"
)


def is_compiling() -> bool:
    """Whether `torch.compile` is reading the caller, and not running it."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def is_followed(args: Iterable[Any]) -> bool:
    """Whether torch must be told of an operation on these, or it would miss a step."""
    torch, tensors = sys.modules.get("torch"), _tensors(args)
    return bool(torch and tensors) and (
        is_traced() or is_differentiated(tensors) or is_transformed()
    )


def is_traced() -> bool:
    """Whether operators are being intercepted, as by `torch.export`, or a backward's compile."""
    core = sys.modules["torch"]._C
    return core._len_torch_dispatch_stack() > 0 or core._dispatch_tls_is_dispatch_key_included(
        core.DispatchKey.PreDispatch
    )


def is_differentiated(args: Iterable[Any]) -> bool:
    """Whether a backward pass may want the gradient of an operation on these."""
    is_enabled = sys.modules["torch"].is_grad_enabled()
    return is_enabled and any(getattr(arg, "requires_grad", False) for arg in args)


def is_transformed() -> bool:
    """Whether torch follows calls in a way that kernels cannot join."""
    core = sys.modules["torch"]._C
    return core._are_functorch_transforms_active() or core._is_tracing() or _is_forward_mode()


def refuse_transforms(what: str) -> None:
    if is_transformed():
        raise TileError(_UNFOLLOWED.format(what))


def refusing_tangents(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    """For the parts of an operator. torch would call them, and drop the tangents without a word."""

    @wraps(function)
    def checked(*args: Any, **named: Any) -> Any:
        if _is_forward_mode():
            raise TileError(_UNFOLLOWED.format(what))
        return function(*args, **named)

    return checked


def fix_offset(written: Any) -> None:
    """While compiling, bind the graph to where this view starts, if that depends on its sizes.

    Inductor in torch 2.13 takes such an offset for 0, and has an operator write to the wrong place.
    """
    node = getattr(written.storage_offset(), "node", None)
    if node is not None and not node.expr.is_Symbol:
        for symbol in node.expr.free_symbols:
            node.shape_env.evaluate_expr(symbol)


def _is_forward_mode() -> bool:
    torch = sys.modules["torch"]
    return torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def guard_unfollowed(guards: Guards, args: Iterable[Any]) -> None:
    """What `is_followed` reads, but for what torch's own test of a plan's tensors covers."""
    if tensors := _tensors(args):
        torch = sys.modules["torch"]
        guards.require(f"{guards.held(torch.autograd.forward_ad)}._current_level < 0")
        if any(tensor.requires_grad for tensor in tensors):
            guards.require(f"not {guards.held(torch.is_grad_enabled)}()")


def untraced(function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """Break the graph that is being compiled, and call `function` as it is."""
    from cktile_jit.runtime.untraced import call

    return call(function, *args, **named)


def _tensors(args: Iterable[Any]) -> list[Any]:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return [arg for arg in args if tensor in type(arg).__mro__]
