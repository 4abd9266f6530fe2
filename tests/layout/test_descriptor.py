import math
import operator
import pickle
import random

import numpy as np
import pytest

from cktile_jit import layout as ck
from cktile_jit.errors import TileError

OUTSIDE = -1


class Opaque:
    """Stands for a run-time value: it does arithmetic, and refuses to be looked at."""

    def __init__(self, value):
        self.value = value

    def _refuse(self, *_):
        raise AssertionError("a run-time value was inspected")

    __bool__ = __index__ = __hash__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __array_ufunc__ = None


def reveal(value):
    return value.value if isinstance(value, Opaque) else value


for name in ("add", "sub", "mul", "floordiv", "mod", "xor"):
    op = getattr(operator, name)
    setattr(Opaque, f"__{name}__", lambda a, b, op=op: Opaque(op(a.value, reveal(b))))
    setattr(Opaque, f"__r{name}__", lambda a, b, op=op: Opaque(op(b, a.value)))


def take(array, index):
    """`array[index]`, or OUTSIDE."""
    inside = (index >= 0) & (index < len(array))
    return np.where(np.expand_dims(inside, [*range(index.ndim, index.ndim + array.ndim - 1)]),
                    array[index * inside], OUTSIDE)  # fmt: skip


def random_transform(rng, array, wrap):
    """A transform of the first dimensions, how many it takes, and NumPy's idea of the result."""
    n, rest, a, b = len(array), array.shape[1:], rng.randint(0, 3), rng.randint(1, 4)
    i, j = np.indices((b, 3))
    factor, begin = math.gcd(n, 6), rng.randrange(n)
    padded = np.pad(array, [(a, b)] + [(0, 0)] * len(rest), constant_values=OUTSIDE)
    options = [
        (ck.make_pass_through_transform, (n,), 1, array),
        (ck.make_pad_transform, (n, a, b), 1, padded),
        (ck.make_right_pad_transform, (n, b), 1, padded[a:]),
        (ck.make_left_pad_transform, (n, a), 1, padded[:-b]),
        (ck.make_slice_transform, (n, begin, n), 1, array[begin:]),
        (ck.make_offset_transform, (b, a - 1), 1, take(array, np.arange(b) + a - 1)),
        (ck.make_modulo_transform, (n, n + b), 1, array[np.arange(n + b) % n]),
        (ck.make_embed_transform, ([b, 3], [a - 1, 1]), 1, take(array, i * (a - 1) + j)),
        (ck.make_unmerge_transform, ([factor, n // factor],), 1, array.reshape(factor, -1, *rest)),
        (ck.make_insert_transform, (b,), 0, np.stack([array] * b)),
        (ck.make_replicate_transform, ([2, 1],), 0, np.stack([array[None]] * 2)),
    ]
    if rest:
        swizzled = [take(row, np.arange(rest[0]) ^ r % rest[0]) for r, row in enumerate(array)]
        options += [
            (ck.make_freeze_transform, (begin,), 1, array[begin]),
            (ck.make_merge_transform, ([n, rest[0]],), 2, array.reshape(-1, *rest[1:])),
            (ck.make_merge_transform, ([n, *rest],), array.ndim, array.ravel()),
            (ck.make_xor_transform, ([n, rest[0]],), 2, np.stack(swizzled)),
        ]
    make, arguments, rank, result = rng.choice(options)
    arguments = [[*map(wrap, x)] if isinstance(x, list) else wrap(x) for x in arguments]
    return make(*arguments), rank, result


def random_chain(seed, wrap):
    """A descriptor, and the array of offsets that it should describe."""
    rng = random.Random(seed)
    lengths = [rng.choice((2, 3, 4, 6)) for _ in range(rng.randint(1, 3))]
    descriptor = ck.make_naive_tensor_descriptor_packed([*map(wrap, lengths)])
    array = np.arange(math.prod(lengths)).reshape(lengths)
    for _ in range(4):
        old = rng.sample(range(array.ndim), array.ndim)
        transform, rank, array = random_transform(rng, array.transpose(old), wrap)
        new = rng.sample(range(array.ndim), array.ndim)
        kept = [ck.make_pass_through_transform(descriptor.lengths[dim]) for dim in old[rank:]]
        made = array.ndim - len(kept)
        descriptor = ck.transform_tensor_descriptor(
            descriptor, [transform, *kept], [old[:rank], *old[rank:]], [new[:made], *new[made:]]
        )
        array = array.transpose(np.argsort(new))
    return descriptor, array


@pytest.mark.parametrize("lengths", ["static", "run-time", "mixed"])
def test_random_chains_agree_with_numpy(lengths):
    rng = random.Random(0)
    wrap = {"static": int, "run-time": Opaque, "mixed": lambda x: rng.choice((int, Opaque))(x)}
    for seed in range(300):
        descriptor, expected = random_chain(seed, wrap[lengths])
        assert tuple(map(reveal, descriptor.lengths)) == expected.shape
        index = tuple(np.indices(expected.shape))
        for lift in (
            lambda x: x,
            lambda x: x.lifted(reveal) if hasattr(x, "lifted") else reveal(x),
        ):
            offsets, bounds = descriptor.locate(index, lift)
            inside = np.ones(expected.shape, bool)
            for lower, length in bounds:
                inside &= (reveal(lower) >= 0) & (reveal(lower) < reveal(length))
            assert np.array_equal(np.where(inside, reveal(offsets), OUTSIDE), expected), seed


def padded_rows():
    """Rows of 5 at a pitch of 6, merged, padded to 20, and cut into rows of 4."""
    descriptor = ck.make_naive_tensor_descriptor([3, 5], [6, 1])
    for transform, lower, upper in (
        (ck.make_merge_transform([3, 5]), [0, 1], [0]),
        (ck.make_right_pad_transform(15, 5), [0], [0]),
        (ck.make_unmerge_transform([5, 4]), [0], [0, 1]),
    ):
        descriptor = ck.transform_tensor_descriptor(descriptor, [transform], [lower], [upper])
    return descriptor


def test_offsets_and_validity():
    descriptor = padded_rows()
    assert (descriptor.lengths, descriptor.element_space_size) == ((5, 4), 17)
    assert [descriptor.offset([1, j]) for j in range(4)] == [4, 6, 7, 8]
    assert descriptor.is_valid(np.indices((5, 4))).ravel().tolist() == [True] * 15 + [False] * 5
    assert not descriptor.is_valid((0, 4))
    assert not descriptor.is_valid((-1, 0))


def test_only_bounds_that_can_fail_are_listed():
    assert padded_rows().locate((3, 3)) == (18, [(15, 15)])
    n = Opaque(8)
    base = ck.make_naive_tensor_descriptor_packed([n])
    for length, count in ((n, 0), (Opaque(8), 1)):
        through = [ck.make_pass_through_transform(length)]
        assert len(ck.transform_tensor_descriptor(base, through, [0], [0]).locate((1,))[1]) == count


def test_split_replaces_the_divisions():
    calls = []

    def split(*arguments):
        calls.append(arguments)
        return 2, 1

    assert padded_rows().locate((1, 2), split=split)[0] == 13
    assert calls == [(0, 6, (3, 5))]


def test_naive_descriptors():
    aligned = ck.make_naive_tensor_descriptor_aligned((2, 3, 5), 4)
    assert aligned == ck.make_naive_tensor_descriptor(np.array([2, 3, 5]), [24, 8, 1])
    assert aligned.element_space_size == 45
    assert ck.make_naive_tensor_descriptor_packed((0, 3)).element_space_size == 0
    assert ck.make_naive_tensor_descriptor_packed(()).offset(()) == 0


def test_a_descriptor_is_a_value():
    assert {pickle.loads(pickle.dumps(padded_rows()))} == {padded_rows()}
    assert "then lengths (15,): [0, 1] -> [0] by Merge(low_lengths=(3, 5))" in repr(padded_rows())


@pytest.mark.parametrize(
    ("transform", "lower", "upper", "message"),
    [
        (ck.make_pass_through_transform(7), [0], [0], "have length 7, but it has 8; take"),
        (ck.make_pad_transform(6, 1, 1), [0], [0], "have length 6, but it has 8"),
        (ck.make_slice_transform(9, 0, 4), [0], [0], "have length 9, but it has 8"),
        (ck.make_modulo_transform(16, 32), [0], [0], "have length 16, but it has 8"),
        (ck.make_unmerge_transform([3, 3]), [0], [0, 1], "have length 9, but it has 8"),
        (ck.make_freeze_transform(8), [0], [], "freeze it at an index below 8"),
        (ck.make_merge_transform([2, 4]), [0], [0], "has 2 lower dimensions"),
        (ck.make_unmerge_transform([2, 4]), [0], [0], "has 2 upper dimensions"),
        (ck.make_unmerge_transform([2, 4]), [0], [0, 2], "upper_dims .* without gaps"),
        (ck.make_insert_transform(2), [], [0], "lower_dims .* pass through those that stay"),
        (8, [0], [0], "8 is not a transform"),
    ],
)
def test_a_transform_that_does_not_match(transform, lower, upper, message):
    base = ck.make_naive_tensor_descriptor_packed([8])
    with pytest.raises(TileError, match=message):
        ck.transform_tensor_descriptor(base, [transform], [lower], [upper])


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (ck.make_slice_transform, (8, 2, 9), "begin <= end <= length"),
        (ck.make_pad_transform, (8, -1, 0), "left padding must be at least 0"),
        (ck.make_pass_through_transform, (8.0,), "must be an integer, not 8.0"),
        (ck.make_pass_through_transform, (np.ones(2),), "must be an integer"),
        (ck.make_embed_transform, ([2, 2], [1]), "coefficients must have 2 items"),
        (ck.make_xor_transform, ([2, 2, 2],), "must have 2 items"),
        (ck.make_merge_transform, ([],), "at least one length"),
        (ck.make_naive_tensor_descriptor, ([2, 2], [1]), "strides must have 2 items"),
        (padded_rows().offset, ([1],), "the index must have 2 items"),
    ],
)
def test_bad_parameters(make, arguments, message):
    with pytest.raises(TileError, match=message):
        make(*arguments)
