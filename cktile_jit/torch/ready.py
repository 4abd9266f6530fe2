"""Calls of `ck.ops` that torch follows. Each becomes an operator, with any gradient it has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cktile_jit.dtypes import as_dtype
from cktile_jit.errors import TileError
from cktile_jit.ops.flash.rules import Rules
from cktile_jit.ops.flash.sizes import result_shape
from cktile_jit.runtime.following import untraced
from cktile_jit.torch import attention, checks, norms, opaque, products

_CHOICES = "block", "waves", "stages", "schedule", "split_k"
_NUMBERS = "scale", "eps", "a_scale", "b_scale"
_NUMPYS_NUMBERS = np.ndarray, np.floating, np.integer
_PLAIN_PRODUCT = ("a", "b", "bias", "out_dtype", *_CHOICES)


def follow(ready: Callable[..., Any], check: Callable[..., Any], given: dict[str, Any]) -> Any:
    """`ready` is the function that `planned` made of `check`, and `given` its arguments by name."""
    given = {name: _as_number(name, x) for name, x in given.items()}
    out, first = given["out"], next(iter(given.values()))
    if torch.compiler.is_dynamo_compiling() and any(map(_is_foreign, given.values())):
        return untraced(ready, *given.values())
    if not (torch.is_tensor(first) and (out is None or torch.is_tensor(out))):
        return opaque.unfollowed(ready, check, given)
    if out is None:
        return _result(ready, check, given)

    # torch follows only operators that return their results, and a backward pass needs the inputs.
    given = {name: x.clone() if x is out and name != "out" else x for name, x in given.items()}
    given["out"] = None
    if "out_dtype" in given and given["out_dtype"] is None:
        given["out_dtype"] = out.dtype
    result = _result(ready, check, given)
    if result.shape != out.shape or result.dtype != out.dtype:
        raise TileError(
            f"`out` of {opaque.name_of(check)} is {out.dtype} of shape {tuple(out.shape)}, but the "
            f"result is {result.dtype} of {tuple(result.shape)}"
        )
    return out.copy_(result)


def _result(ready: Callable[..., Any], check: Callable[..., Any], given: dict[str, Any]) -> Any:
    name = opaque.name_of(check)
    if any(map(_is_foreign, given.values())):
        return opaque.call(ready, check, given, f"ops.{name} of another library's array")
    if name == "softmax":
        return norms.softmax(given["x"])
    if name in ("rmsnorm", "layernorm"):
        vectors, eps = (
            (given["weight"], given.get("bias")),
            checks.number(name, "eps", given["eps"]),
        )
        return norms.norm(given["x"], *vectors, eps, name == "layernorm")
    if name == "transpose":
        return products.transpose(given["x"])
    if name == "attention":
        return _attention(**given)
    if name != "matmul":
        return opaque.call(ready, check, given, f"ops.{name}")
    a, b, bias, dtype, *choices = (given[each] for each in _PLAIN_PRODUCT)
    is_plain = all(x is None for each, x in given.items() if each not in _PLAIN_PRODUCT)
    if is_plain and all(torch.is_tensor(x) and x.is_floating_point() for x in (a, b)):
        return products.matmul(a, b, bias, _torch_dtype(dtype), *choices)
    unlike = "scales or integers" if given["epilogue"] is None else "an epilogue"
    return opaque.call(ready, check, given, f"ops.matmul with {unlike}")


def _attention(q: Any, k: Any, v: Any, out: None, causal: Any, scale: Any) -> Any:
    op, is_causal = "attention", checks.flag("attention", "causal", causal)
    checks.operands(op, q, k, v, casts=False)
    result_shape(q.shape, k.shape, v.shape)
    rules = Rules(scale=checks.number(op, "scale", scale), right=0 if is_causal else -1)
    return attention.attend(q, k, v, rules)[0]


def _as_number(name: str, x: Any) -> Any:
    """To the compiler, NumPy's scalars are arrays, and so another library's."""
    is_numpys = name in _NUMBERS and isinstance(x, _NUMPYS_NUMBERS)
    return float(x) if is_numpys and x.ndim == 0 else x


def _is_foreign(x: Any) -> bool:
    if isinstance(x, torch.Tensor | int | float | np.dtype | torch.dtype) or callable(x):
        return False
    return isinstance(x, np.ndarray) or hasattr(x, "__dlpack__")


@opaque.when_compiled
def _torch_dtype(dtype: Any) -> Any:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    return getattr(torch, as_dtype(dtype).name, dtype)
