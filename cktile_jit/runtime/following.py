"""Whether torch is following a call, to compile it or for its gradient. None of this imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from cktile_jit.runtime.guards import Guards


def is_compiling() -> bool:
    """Whether `torch.compile` is reading the caller, and not running it."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def is_followed(args: Iterable[Any]) -> bool:
    """Whether torch must be told of an operation on these, or it would miss a step."""
    torch, tensors = sys.modules.get("torch"), _tensors(args)
    return bool(torch and tensors) and (is_traced() or is_differentiated(tensors))


def is_traced() -> bool:
    """Whether operators are being intercepted, as by `torch.export`, or a backward's compile."""
    return sys.modules["torch"]._C._len_torch_dispatch_stack() > 0


def is_differentiated(args: Iterable[Any]) -> bool:
    """Whether autograd, in either mode, may want the derivative of an operation on these."""
    torch = sys.modules["torch"]
    if torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args):
        return True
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
