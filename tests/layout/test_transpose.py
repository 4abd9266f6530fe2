import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.errors import TileError
from cktile_jit.layout import (
    DefaultTranspose,
    Encoding,
    InputTileDistributionTraits,
    OutputTileDistributionTraits,
    TransposeTileDistrChecker,
    as_distribution,
    input_tile_distribution_encoding,
    make_embed_tile_distribution_encoding,
)
from tests.layout.random_layouts import random_encoding

QUAD = DefaultTranspose(np.float16).quad_input_encoding(16)


def read_transposed(chunks):
    """What `ds_read_b64_tr_b16` or `_b8` makes of [lane, access, element, ...]."""
    run = chunks.shape[2]
    lane, j = np.indices((len(chunks), run))
    source = lane // 16 * 16 + 16 // run * j + lane % 16 // run
    return chunks[source, :, lane % run].swapaxes(1, 2)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("lanes", [16, 32, 64])
@pytest.mark.parametrize(("dtype", "run"), [(np.float16, 4), (np.int8, 8)])
def test_traits_describe_what_the_instruction_does(dtype, run, lanes, seed):
    quad = DefaultTranspose(dtype).quad_input_encoding(lanes)
    encoding = make_embed_tile_distribution_encoding(random_encoding(seed, 2, size=48), quad)
    traits = OutputTileDistributionTraits(encoding, dtype)
    addressed = as_distribution(encoding).coordinates()
    received = read_transposed(addressed.reshape(len(addressed), -1, run, 2))
    result = as_distribution(traits.transposed_encoding).coordinates()
    assert np.array_equal(result, received.reshape(result.shape)[..., ::-1])
    assert traits.lane_group_size == lanes
    assert traits.element_order == tuple(range(result.shape[1]))
    back = InputTileDistributionTraits(traits.transposed_encoding, dtype)
    assert back.transposed_encoding == encoding
    assert TransposeTileDistrChecker(as_distribution(encoding), dtype)


@pytest.mark.parametrize(
    ("encoding", "dtype", "rule"),
    [
        (Encoding([], [[4]], [], [], [1], [0]), "float16", "must have 2 dimensions, not 1"),
        (QUAD, "int8", r"digits \(4,\) of dimension 0 must end with the quad's \(8,\)"),
        (QUAD, "float32", "8- and 16-bit elements, not float32"),
        (
            Encoding([], [[4], [4, 4]], [[1, 2]], [[0, 0]], [2], [1]),
            "float16",
            r"dimension 1 must end with the quad's \(1, 4, 4\)",
        ),
        (
            Encoding([], [[4], [2, 4, 4]], [[1, 2, 2]], [[0, 0, 1]], [2], [2]),
            "float16",
            "last P dimension must end with.*groups of 32 lanes",
        ),
        (
            Encoding([], [[2, 4], [1, 4, 4]], [[2, 1, 2]], [[0, 1, 1]], [2, 1], [2, 0]),
            "float16",
            r"Y dimensions must end with \(2, 2\)",
        ),
    ],
)
def test_a_broken_rule_is_named(encoding, dtype, rule):
    with pytest.raises(TileError, match=rule) as error:
        OutputTileDistributionTraits(encoding, dtype)
    checker = TransposeTileDistrChecker(encoding, dtype)
    assert (checker.distr_encoding_valid, checker.reason) == (False, error.value.message)


def test_the_input_encoding_repeats_a_wave_over_the_block():
    assert input_tile_distribution_encoding(QUAD, 2, 3, 4, 5) == Encoding(
        [],
        [[3, 5, 4], [2, 4, 1, 4, 4]],
        [[2, 1], [2, 1, 2]],
        [[1, 1], [2, 2, 3]],
        [2, 1, 2],
        [0, 0, 4],
    )


class EightByEight(DefaultTranspose):
    lane_group_sizes = (8,)

    def quad_input_encoding(self, lane_group_size):
        return Encoding([], [[8], [8]], [[1]], [[0]], [2], [0])

    quad_output_encoding = quad_input_encoding

    def group_func(self, index):
        return (*index[:-1], 7 - index[-1])


@pytest.mark.parametrize("policy", [EightByEight, EightByEight(np.float16)])
def test_a_users_policy(policy):
    encoding = Encoding([], [[4, 8], [8]], [[1, 1]], [[0, 1]], [2], [0])
    assert not TransposeTileDistrChecker(encoding, np.float16)
    traits = OutputTileDistributionTraits(encoding, np.float16, policy=policy)
    assert traits.transposed_encoding == Encoding([], [[8], [4, 8]], [[2, 1]], [[0, 0]], [2], [1])
    assert (traits.lane_group_size, traits.element_order) == (8, (7, 6, 5, 4, 3, 2, 1, 0))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"transpose_dims": (0, 1)}, r"must swap \(1, 0\)"),
        ({"lane_group_sizes": (8,)}, "must be 16, 32 or 64, not 8"),
        ({"group_func": lambda self, index: (0,)}, "loses elements"),
        ({"quad_output_encoding": lambda self, size: QUAD}, "do not match"),
        ({"quad_input_encoding": lambda self, size: random_encoding(0, 3)}, "is malformed"),
        ({"validate": lambda self, encoding, reverse: 64}, "lacks its quad"),
    ],
)
def test_a_faulty_policy(members, message):
    policy = type("Faulty", (DefaultTranspose,), members)
    with pytest.raises(TileError, match=message):
        _ = OutputTileDistributionTraits(QUAD, np.float16, policy).element_order


def test_a_policy_must_be_one_for_the_dtype():
    with pytest.raises(TileError, match="derive one from DefaultTranspose"):
        OutputTileDistributionTraits(QUAD, np.float16, "default")
    with pytest.raises(TileError, match="cannot move float16"):
        OutputTileDistributionTraits(QUAD, np.float16, DefaultTranspose(np.int8))


def test_the_traits_take_their_direction_as_an_argument_too():
    quad = ck.DefaultTranspose(ck.float16).quad_input_encoding(16)
    loaded = ck.TransposeTileDistributionTraits(quad, ck.float16).transposed_encoding
    assert loaded == ck.OutputTileDistributionTraits(quad, ck.float16).transposed_encoding != quad
    back = ck.TransposeTileDistributionTraits(loaded, ck.float16, reverse=True)
    assert back.transposed_encoding == quad and quad.hs_lengthss[1][-1] * 2 == ck.DS_READ_TR_SIZE
