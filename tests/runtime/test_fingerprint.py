import array
import dataclasses
import functools
import importlib
import types
from typing import NamedTuple

import numpy as np
import pytest

from cktile_jit.heap.mentions import mentions
from cktile_jit.layout import Generic2dBlockShape
from cktile_jit.runtime.fingerprint import Fingerprint, key_of


@dataclasses.dataclass
class Config:
    size: object
    calls: int = 0

    def doubled(self):
        return self.size * FACTOR


@dataclasses.dataclass(slots=True)
class Slotted:
    size: object


class Pair(NamedTuple):
    first: object
    second: object = 0


FACTOR = 2
SETTINGS = types.ModuleType("settings")
SETTINGS.size = 1


def adder(n):
    return lambda x: x + n


def with_default(n):
    return lambda x, n=n: x + n


WRAPPERS = [
    lambda v: v,
    lambda v: (0, v),
    lambda v: [[v]],
    lambda v: {"k": v},
    lambda v: {v},
    lambda v: types.SimpleNamespace(v=v),
    lambda v: functools.partial(max, v),
    lambda v: Config(v).doubled,
    lambda v: np.array([v]),
    Config,
    Slotted,
    Pair,
    adder,
    with_default,
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_values_differ_by_type_and_bits_and_by_nothing_else(wrap):
    def values():
        return 1, 1.0, True, np.int8(1), np.float32(1), 0.0, -0.0, float("nan"), "1", None

    first, again = ([key_of(wrap(value)) for value in values()] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(first)


def test_containers_differ_by_kind_and_order():
    values = [(1, 2), [1, 2], Pair(1, 2), (2, 1), {1: 2}, {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    assert len({key_of(value) for value in values}) == len(values)


def test_a_block_shape_is_the_same_after_it_has_been_used():
    used, fresh, other = (Generic2dBlockShape((4, 256), (4, 64), (1, v), 64) for v in (4, 4, 2))
    assert used.distribution.lengths == (4, 256)
    assert key_of(used) == key_of(fresh) != key_of(other)


def test_a_subclass_of_a_type_with_hidden_state_is_not_judged_by_its_attributes():
    class Table(array.array):
        pass

    assert key_of(Table("i", [1])) != key_of(Table("i", [2]))


def test_cycles_end():
    def recursive(n):
        return n and recursive(n - 1)

    loop = []
    loop.append(loop)
    assert key_of(loop) != key_of(recursive)


def test_an_argument_that_changes_in_place_gets_a_new_key():
    config = Config([1])
    before = key_of(config)
    config.size[0] = 1.0
    assert key_of(config) != before
    config.size[0] = 1
    assert key_of(config) == before


@functools.cache
def cached_helper():
    return [FACTOR for _ in range(2)]


def test_what_is_watched(monkeypatch):
    cell, table, config, whole, array = 1, {"k": [1]}, Config(1), Config(1), np.zeros(2)

    def helper(n=1, *, m=1):
        return n + m + cell

    def kernel(x):
        return helper() + SETTINGS.size + table["k"][0] + config.size + whole.doubled() + array[0]

    def set_cell():
        nonlocal cell
        cell = True

    changes = [
        set_cell,
        lambda: monkeypatch.setitem(globals(), "FACTOR", 2.0),
        lambda: monkeypatch.setattr(SETTINGS, "size", 2),
        lambda: monkeypatch.setattr(Config, "doubled", lambda self: 0),
        lambda: table.update(j=0),
        lambda: table["k"].append(2),
        lambda: setattr(config, "size", 2),
        lambda: setattr(whole, "size", 2),
        lambda: setattr(helper, "__defaults__", (2,)),
        lambda: helper.__kwdefaults__.update(m=2),
        lambda: array.fill(1),
    ]
    for number, change in enumerate(changes):
        before = Fingerprint(kernel, is_kernel=True)
        config.calls += 1  # The kernel names only `config.size`.
        assert before.watches.hold()
        change()
        assert not before.watches.hold(), number
        assert Fingerprint(kernel, is_kernel=True).key != before.key, number


def test_pytests_assertions_lead_nowhere(request):
    def kernel(x):
        assert x < 1

    fingerprint = Fingerprint(kernel, is_kernel=True)
    request.node.user_properties.append(("changed", True))
    assert fingerprint.watches.hold()
    assert [name for _, name, _ in mentions(kernel.__code__).paths] == ["AssertionError"]


@pytest.mark.parametrize(("other", "is_watched"), [("", False), ("import cktile_jit", True)])
def test_an_installed_package_is_watched_if_it_uses_ours(tmp_path, monkeypatch, other, is_watched):
    name = f"installed_{is_watched}"
    (folder := tmp_path / "site-packages" / name).mkdir(parents=True)
    (folder / "__init__.py").write_text(other)
    (folder / "config.py").write_text("SIZE = 1\ndef size(): return SIZE\nclass Options: pass")
    monkeypatch.syspath_prepend(folder.parent)
    config = importlib.import_module(f"{name}.config")
    options = config.Options()
    called, named, held = map(Fingerprint, (config.size, lambda: config.SIZE, options))
    config.SIZE = options.size = 2
    assert called.watches.hold() != is_watched
    assert not named.watches.hold() and not held.watches.hold()


def test_a_large_array_counts_by_identity_and_is_never_read():
    vast, other = (np.broadcast_to(np.zeros(1), (2**50,)) for _ in range(2))
    assert key_of([vast]) == key_of([vast]) != key_of([other])


def test_the_globals_of_a_wrapped_helper_are_watched(monkeypatch):
    fingerprint = Fingerprint(lambda: cached_helper())
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert not fingerprint.watches.hold()
