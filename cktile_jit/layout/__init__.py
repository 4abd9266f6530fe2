"""Encodings, distributions and descriptors: immutable, printable, and free of the compiler.

encoding, digits, distribution    which lane holds which element
named, coalesced, block_shape     ways to make a distribution
transpose, curve                  CK Tile's transpose traits, and its orders of access
transforms, descriptor            from an element's coordinates to its place in memory
lds, banks                        layouts of LDS, and their bank conflicts
"""

from cktile_jit.layout.block_shape import Generic2dBlockShape
from cktile_jit.layout.coalesced import coalesced_distribution
from cktile_jit.layout.curve import space_filling_curve
from cktile_jit.layout.descriptor import (
    TensorDescriptor,
    make_naive_tensor_descriptor,
    make_naive_tensor_descriptor_aligned,
    make_naive_tensor_descriptor_packed,
    transform_tensor_descriptor,
)
from cktile_jit.layout.digits import Digit
from cktile_jit.layout.distribution import (
    Distribution,
    as_distribution,
    make_static_tile_distribution,
)
from cktile_jit.layout.encoding import (
    Encoding,
    make_embed_tile_distribution_encoding,
    make_reduce_tile_distribution_encoding,
    tile_distribution_encoding,
)
from cktile_jit.layout.lds import make_padded_descriptor, make_swizzled_descriptor
from cktile_jit.layout.named import named_distribution
from cktile_jit.layout.transforms import (
    Transform,
    make_embed_transform,
    make_freeze_transform,
    make_insert_transform,
    make_left_pad_transform,
    make_merge_transform,
    make_modulo_transform,
    make_offset_transform,
    make_pad_transform,
    make_pass_through_transform,
    make_replicate_transform,
    make_right_pad_transform,
    make_slice_transform,
    make_unmerge_transform,
    make_xor_transform,
)
from cktile_jit.layout.transpose import (
    DS_READ_TR_SIZE,
    DefaultTranspose,
    InputTileDistributionTraits,
    OutputTileDistributionTraits,
    TransposeTileDistrChecker,
    TransposeTileDistributionTraits,
    input_tile_distribution_encoding,
)

__all__ = [
    "DS_READ_TR_SIZE",
    "DefaultTranspose",
    "Digit",
    "Distribution",
    "Encoding",
    "Generic2dBlockShape",
    "InputTileDistributionTraits",
    "OutputTileDistributionTraits",
    "TensorDescriptor",
    "Transform",
    "TransposeTileDistrChecker",
    "TransposeTileDistributionTraits",
    "as_distribution",
    "coalesced_distribution",
    "input_tile_distribution_encoding",
    "make_embed_tile_distribution_encoding",
    "make_embed_transform",
    "make_freeze_transform",
    "make_insert_transform",
    "make_left_pad_transform",
    "make_merge_transform",
    "make_modulo_transform",
    "make_naive_tensor_descriptor",
    "make_naive_tensor_descriptor_aligned",
    "make_naive_tensor_descriptor_packed",
    "make_offset_transform",
    "make_pad_transform",
    "make_padded_descriptor",
    "make_pass_through_transform",
    "make_reduce_tile_distribution_encoding",
    "make_replicate_transform",
    "make_right_pad_transform",
    "make_slice_transform",
    "make_static_tile_distribution",
    "make_swizzled_descriptor",
    "make_unmerge_transform",
    "make_xor_transform",
    "named_distribution",
    "space_filling_curve",
    "tile_distribution_encoding",
    "transform_tensor_descriptor",
]
