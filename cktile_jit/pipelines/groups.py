"""Which tile each block takes, where the rows are in groups that only the device knows."""

from __future__ import annotations

from typing import Any, NamedTuple

import cktile_jit as ck
from cktile_jit.layout.arguments import as_int
from cktile_jit.pipelines.order import block_by_chiplet, place_tile


class GroupTile(NamedTuple):
    """A block's share of a grouped product."""

    #: False for a block that the grid had to spare. It should return at once.
    exists: Any
    #: One more than the last group's number, for the rows that follow all the groups.
    group: Any
    #: The tile's first row, and the end of its group.
    row: Any
    end: Any
    #: Counted in tiles.
    column: Any


def most_row_tiles(rows: int, groups: int, height: int) -> int:
    """How many tiles of this height the groups and the rows after them can take, at worst."""
    return min((rows + (groups + 1) * (height - 1)) // height, rows)


@ck.tile_function
def place_group_tile(
    ends: Any, rows: Any, height: int, columns: Any, most_groups: int
) -> GroupTile:
    """For a grid of `most_row_tiles(...) * columns` blocks. Group g is rows `ends[g-1]:ends[g]`.

    `ends` is a 1-D array of at most `most_groups` integers. One that falls, or passes the `rows`,
    counts as the nearest that does not, so each row is in exactly one group. All of a block's
    threads must call it.
    """
    capacity = ck.ceil_div(as_int(most_groups, "most_groups", 0) + 1, ck.get_warp_size())
    lanes = ck.named_distribution([{"lane": ck.get_warp_size(), "own": capacity}], "lane", "own")
    (group,), view = ck.tile_indices(lanes), ck.make_naive_tensor_view(ends)
    assert ends.shape[0] <= most_groups

    def limits(shift: int) -> Any:
        loaded = ck.load_tile(ck.make_tile_window(view, lanes.lengths, (shift,), lanes))
        inside = ck.minimum(ck.maximum(loaded, 0), rows)
        limit = ck.where(group + shift < ends.shape[0], inside, rows).astype(ck.int32)
        return ck.block_tile_scan(limit, ck.maximum, axis=0)

    starts, stops = limits(-1), limits(0)
    tiles = (stops - starts + (height - 1)) // height
    before = ck.block_tile_scan(tiles, ck.add, axis=0) - tiles
    blocks = _total(tiles) * columns
    number = block_by_chiplet(blocks)
    tile = number // ck.assume(columns, low=1)
    is_own = (before <= tile) & (tile < before + tiles)
    found = [_total(ck.where(is_own, x, 0)) for x in (group, starts, stops, before)]
    group, start, end, first, blocks, number = _from_first_thread(*found, blocks, number)
    count = ck.maximum(ck.ceil_div(end - start, height), 1)
    exists = ck.block_id(0) < blocks
    within = ck.assume(ck.where(exists, number - first * columns, 0), low=0, high=2**31 - 1)
    row, column = place_tile([count, columns], within)
    return GroupTile(exists, group, ck.assume(start + row * height, low=0, high=2**30), end, column)


@ck.tile_function
def _total(tile: Any) -> Any:
    total = ck.block_tile_reduce(tile.astype(ck.int32), ck.add).item()
    return ck.assume(int(total), low=0, high=2**30)


@ck.tile_function
def _from_first_thread(*counts: Any) -> list[Any]:
    """Through LDS, after which the compiler knows that the block agrees on them.

    Loops and addresses then stay in scalar registers, and windows can be copied straight to LDS.
    """
    lds = ck.make_lds_view((len(counts),), ck.int32)
    if ck.thread_id() == 0:
        for place, count in enumerate(counts):
            ck.store_scalar(lds, place, count)
    ck.block_sync_lds()
    agreed = [int(ck.load_scalar(lds, place)) for place in range(len(counts))]
    ck.release_lds(lds)
    return [ck.assume(count, low=0, high=2**30) for count in agreed]
