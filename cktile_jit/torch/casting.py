"""Autocast's rules, which torch applies only to its own operators."""

from __future__ import annotations

from typing import Any

import torch

_CAST = torch.float16, torch.bfloat16, torch.float32
#: The norms that autocast runs in float32. They differ by device, and by torch's release.
_IN_FLOAT32 = tuple(
    f"{name} on {device}"
    for name in ("layer_norm", "rms_norm")
    for device in ("cpu", "cuda")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device.upper()}")
)


def autocast(*tensors: Any, dtype: Any = None) -> tuple[Any, ...]:
    """As the operands of a product, or to `dtype`."""
    if not is_autocasting(tensors[0]):
        return tensors
    dtype = dtype or torch.get_autocast_dtype(tensors[0].device.type)
    return tuple(_cast(x, dtype) for x in tensors)


def autocast_for_norm(op: str, x: Any) -> Any:
    is_widened = is_autocasting(x) and f"{op} on {x.device.type}" in _IN_FLOAT32
    return _cast(x, torch.float32) if is_widened else x


def is_autocasting(x: Any) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _cast(x: Any, dtype: Any) -> Any:
    return x.to(dtype) if x is not None and x.dtype in _CAST else x
