"""`cktile draw`: finds an instruction by a part of its name, and shows its layouts."""

from __future__ import annotations

import difflib
import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from cktile_jit.cli.status import OK
from cktile_jit.errors import TileError
from cktile_jit.targets import TARGETS, Target, get_target

if TYPE_CHECKING:
    from cktile_jit.intrinsics.cooperative import CooperativeLoad
    from cktile_jit.layout import Distribution


class _Entry(NamedTuple):
    """An instruction, for one target and one choice of types."""

    name: str
    target: Target
    #: What `--dtype` may say to choose it, in its fullest spelling first.
    dtypes: tuple[str, ...]
    thing: Any
    #: Entries in which this is equal give the same picture.
    layout: object
    caption: str = ""


def draw_instruction(options: Namespace) -> int:
    from cktile_jit.pictures import draw

    if options.svg not in (None, "-") and not options.svg.lower().endswith(".svg"):
        raise TileError(f"--svg takes a name ending in .svg, or -, not {options.svg!r}")
    targets = [get_target(options.target)] if options.target else list(TARGETS.values())
    entry = _find(options.instruction, targets, options.dtype)
    thing, title = entry.thing, f"{entry.name} on {entry.target}{entry.caption}"
    if operand := options.operand:
        thing, title = getattr(thing, operand, None), f"{title}, operand {operand}"
        if thing is None:
            has = "has no scales; its operands are a, b and c"
            raise TileError(
                f"{entry.name} {has if hasattr(entry.thing, 'a') else 'takes no --operand'}"
            )
    picture = draw(thing, title=title, target=entry.target)
    if options.svg is None:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(picture.text(shutil.get_terminal_size((100, 24)).columns, color))
    elif options.svg == "-":
        print(picture.svg())
    else:
        picture.save(options.svg)
    return OK


def _entries(target: Target) -> Iterable[_Entry]:
    from cktile_jit.dtypes import BY_NAME, bit_width
    from cktile_jit.intrinsics.cooperative import cooperative_loads
    from cktile_jit.intrinsics.matrix import mma_ops

    for op in mma_ops(target):
        a, b = op.a_dtype.name, op.b_dtype.name
        yield _Entry(op.name, target, (f"{a},{b}", *[a] * (a == b)), op, (op.a, op.b, op.c))
    for load in cooperative_loads(target):
        names = [name for name in reversed([*BY_NAME]) if bit_width(BY_NAME[name]) == load.bits]
        layout = _receivers(load)
        caption = f", in each {layout.threads} lanes: who receives the chunk of lane i, in row i"
        yield _Entry(load.name, target, tuple(names), layout, layout, caption)


def _receivers(load: CooperativeLoad) -> Distribution:
    """Over (addressing lane, position in its chunk), for one group of lanes."""
    from cktile_jit.layout import Digit, Distribution

    digits = {
        bit: Digit(2, dim, 1 << place)
        for dim, bits in enumerate((load.address_bits, load.chunk_bits))
        for place, bit in enumerate(bits)
    }
    lanes, elements = (
        [digits[bit] for bit in sorted(digits, reverse=True) if bit[0] == kind]
        for kind in ("lane", "element")
    )
    return Distribution.from_digits(2, lanes, elements)


def _find(name: str, targets: list[Target], dtype: str | None) -> _Entry:
    """Among entries that are laid out alike, the first stands for all."""
    entries = [entry for target in targets for entry in _entries(target)]
    wanted = name.lower().removeprefix("v_")
    found = [entry for entry in entries if entry.name.removeprefix("v_") == wanted]
    found = found or [entry for entry in entries if wanted in entry.name]
    if not found:
        close = difflib.get_close_matches(name, {entry.name for entry in entries})
        raise TileError(
            f"{f'{targets[0]} has no' if len(targets) == 1 else 'no target has a'} matrix "
            f"instruction or cooperative load {name!r}; "
            f"{f'the nearest are {_listed(close)}; ' * bool(close)}"
            "`cktile instructions TARGET` lists them"
        )
    if dtype:
        offered = _listed((entry.dtypes[0] for entry in found), " or ")
        found = [entry for entry in found if dtype.replace(" ", "") in entry.dtypes]
        if not found:
            raise TileError(f"{name} does not take {dtype}; --dtype can be {offered}")

    if len({entry.name for entry in found}) > 1:
        raise TileError(f"{name!r} could be {_listed(entry.name for entry in found)}; name one")
    distinct = {entry.layout: entry for entry in reversed(found)}.values()
    if len(distinct) > 1:
        typed = len({entry.dtypes for entry in distinct}) > 1
        choices = (f"--target {e.target}" + f" --dtype {e.dtypes[0]}" * typed for e in distinct)
        raise TileError(f"{name} has several layouts; add {_listed(sorted(choices), ' or ')}")
    return found[0]


def _listed(names: Iterable[str], separator: str = ", ") -> str:
    return separator.join(dict.fromkeys(names))
