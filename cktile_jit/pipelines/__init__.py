"""The main loops of the ready kernels, and the parts that they are made of."""

from cktile_jit.pipelines.callbacks import asks_for
from cktile_jit.pipelines.epilogue import store_shuffled
from cktile_jit.pipelines.gemm import OPERAND_TYPES, GemmPipeline, check_schedule, check_types
from cktile_jit.pipelines.order import block_by_chiplet, place_tile, unravel
from cktile_jit.pipelines.outlines import gemm_outline
from cktile_jit.pipelines.products import PlainProduct, accumulator_for, instructions_for
from cktile_jit.pipelines.routes import Route, choose_route, straight_route
from cktile_jit.pipelines.streams import (
    Stream,
    can_go_straight,
    close_streams,
    lies_along_k,
    share_lds,
)
from cktile_jit.pipelines.tables import (
    FAMILIES,
    PLAIN_TILES,
    VECTOR_BYTES,
    GemmTile,
    Room,
    for_target,
    nearest_tile,
)
from cktile_jit.pipelines.turns import PingPong, end_cluster, interleave
from cktile_jit.pipelines.walks import Walk, count_steps

__all__ = [
    "FAMILIES",
    "OPERAND_TYPES",
    "PLAIN_TILES",
    "VECTOR_BYTES",
    "GemmPipeline",
    "GemmTile",
    "PingPong",
    "PlainProduct",
    "Room",
    "Route",
    "Stream",
    "Walk",
    "accumulator_for",
    "asks_for",
    "block_by_chiplet",
    "can_go_straight",
    "check_schedule",
    "check_types",
    "choose_route",
    "close_streams",
    "count_steps",
    "end_cluster",
    "for_target",
    "gemm_outline",
    "instructions_for",
    "interleave",
    "lies_along_k",
    "nearest_tile",
    "place_tile",
    "share_lds",
    "store_shuffled",
    "straight_route",
    "unravel",
]
