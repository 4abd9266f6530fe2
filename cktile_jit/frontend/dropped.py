"""Tiles and windows are immutable, while CK's are updated in place. This catches the habit."""

from __future__ import annotations

from collections import Counter
from typing import Any

from cktile_jit.emit.carried import Carried
from cktile_jit.emit.operators import Operand
from cktile_jit.emit.rehearsal import rehearsed_by
from cktile_jit.emit.trace import current_trace, is_staging
from cktile_jit.errors import TileError, user_frames
from cktile_jit.heap.reach import Body, Reach


def tally() -> Counter[str] | None:
    """What has been staged so far, for `dropped` to compare with."""
    return current_trace().tally.copy() if is_staging() else None


@rehearsed_by(lambda before, value, *_: value)
def dropped(before: Counter[str] | None, value: Any, source: str, name: str | None = None) -> Any:
    """`value`, of the expression `source`. It is a statement, or goes to a parameter `name` that
    nothing reads again."""
    if before is None or value is None:
        return value
    done = current_trace().tally - before
    for result in value if type(value) in (tuple, list) else (value,):
        if not isinstance(result, Carried):
            continue
        if isinstance(result, Operand):
            what, is_wasted = "acc", done["products"] and not done["stores"]
        else:
            what, is_wasted = "window", done["moves"] and not (name and done["accesses"])
        is_wasted = is_wasted and not _is_kept(result)
        if is_wasted and name:
            raise _not_returned(name, result)
        if is_wasted:
            raise TileError(
                f"the result of this call, a {result!r}, is dropped, and tiles and windows are "
                f"immutable; write `{what} = {source}`, or `_ = ...` if it is not needed"
            )
    return value


def _is_kept(result: Any) -> bool:
    """Whether the statement left it in an object, as `cursor.advance()` may before returning it."""
    frame = next(iter(user_frames()))
    reach = Reach([*frame.f_locals.items(), ("", Body(frame.f_code, frame.f_globals))])
    held = (x for record in reach.holders.values() for x in record.contents.values())
    return any(x is result for item in held for x in (item if type(item) is tuple else (item,)))


def updated(value: Any, name: str) -> None:
    """After `name += ...` on a parameter or a loop's item that nothing reads again."""
    if isinstance(value, Operand) and isinstance(value, Carried):
        raise _not_returned(name, value)


def _not_returned(name: str, value: Any) -> TileError:
    return TileError(
        f"this assigns a new {value!r} to `{name}`, and nothing reads it. Tiles and windows are "
        f"immutable, so the caller's stays as it was: return it, and write `{name} = helper(...)`"
    )
