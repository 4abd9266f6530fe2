"""Graph capture. A stream that is being captured records its work, and runs none of it.

To wait for the GPU meanwhile, or to allocate from the driver, ruins the whole capture. Whatever
must do so asks here first, and so fails with the capture intact.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator

from cktile_jit.backends.discovery import find_driver
from cktile_jit.errors import TileError


def is_captured(stream: int) -> bool:
    """The default stream never is."""
    return bool(stream and (driver := find_driver()) and driver.is_capturing(stream))


def refuse_in_capture(streams: Iterable[int], what: str, remedy: str) -> None:
    """For work on `streams` that a graph cannot hold. It would ruin a capture beside them too."""
    if any(map(is_captured, {*streams, *_current_streams()})):
        raise TileError(f"a graph is being captured, but {what}; {remedy}")


def _current_streams() -> Iterator[int]:
    """This thread's, in the libraries that capture."""
    if (torch := sys.modules.get("torch.cuda")) and torch.is_initialized():
        yield torch.current_stream().cuda_stream
    if (cupy := sys.modules.get("cupy.cuda")) and (driver := find_driver()):
        yield cupy.get_current_stream(driver.current_ordinal()).ptr
