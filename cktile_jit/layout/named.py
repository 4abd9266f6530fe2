"""Distributions spelled with named digits in place of CK's lists of indices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cktile_jit.errors import TileError
from cktile_jit.layout.arguments import as_int, as_tuple
from cktile_jit.layout.distribution import Distribution, make_static_tile_distribution
from cktile_jit.layout.encoding import REPLICA, DigitId, Encoding


def named_distribution(
    hs: Sequence[Mapping[str, int]],
    ps: Sequence[Sequence[str]] = (),
    ys: Sequence[str] = (),
    rs: Mapping[str, int] | None = None,
) -> Distribution:
    """A distribution from named digits, each list most significant first.

    `hs` has a dict of digits and their lengths for each tile dimension, and `rs` one for the
    replicas. `ps` names the digits of each P dimension (waves, then lanes), and `ys` those that
    number a thread's elements. A lone name stands for a list of one.

    Each digit appears once in `ps` or `ys`. A replica digit cannot go in `ys`, and a digit of
    length 1 may go unused.

    Example:

        # Element 4 * t + v of 256 is element v of thread t.
        spread = ck.named_distribution(hs=[{"t": 64, "v": 4}], ps=[["t"]], ys=["v"])
        assert (spread.lengths, spread.threads, spread.elements) == ((256,), 64, 4)
    """
    groups = [{} if rs is None else rs, *as_tuple(hs, "hs")]
    ids: dict[str, DigitId] = {}
    lengths = []
    for major, digits in enumerate(groups):
        if not isinstance(digits, Mapping):
            raise TileError(
                f"{'rs' if major == REPLICA else f'hs[{major - 1}]'} must be a dict of names and "
                f"lengths, such as {{'lane': 16, 'vector': 4}}, not {digits!r}"
            )
        for minor, name in enumerate(digits):
            if ids.setdefault(name, (major, minor)) != (major, minor):
                raise TileError(f"two digits are named {name!r}; give each its own name")
        lengths.append(
            [as_int(n, f"the length of digit {name!r}", 1) for name, n in digits.items()]
        )

    unused = dict(ids)

    def claim(names: Any, what: str) -> list[DigitId]:
        claimed = []
        for name in (names,) if isinstance(names, str) else as_tuple(names, what):
            if not isinstance(name, str) or name not in ids:
                raise TileError(f"{what} names the unknown digit {name!r}; use one of {list(ids)}")
            if name not in unused:
                raise TileError(f"digit {name!r} is used twice; name it once, in ps or in ys")
            if what == "ys" and ids[name][0] == REPLICA:
                raise TileError(
                    f"ys names the replica digit {name!r}, but a thread cannot hold copies of an "
                    "element; move it to ps"
                )
            claimed.append(unused.pop(name))
        return claimed

    p_names = (ps,) if isinstance(ps, str) else as_tuple(ps, "ps")
    p_ids, y_ids = [claim(p, f"ps[{i}]") for i, p in enumerate(p_names)], claim(ys, "ys")
    for name, (major, minor) in unused.items():
        if major != REPLICA or lengths[major][minor] > 1:
            raise TileError(f"digit {name!r} is never used; name it once, in ps or in ys")
    return make_static_tile_distribution(Encoding.from_ids(lengths[0], lengths[1:], p_ids, y_ids))
