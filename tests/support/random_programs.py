"""Seeded programs over the whole language. As kernels they give Python's result, or are refused.

`python -m tests.support.random_programs FIRST LAST` runs those seeds and counts the refusals.
"""

import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import cktile_jit as ck
from tests.support.programs import THREADS, load_module, staged

PRELUDE = """
import collections, dataclasses, enum, math, types
import numpy as np
import cktile_jit as ck

STATE, tally = types.ModuleType("state"), 0
Pair = collections.namedtuple("Pair", "left right")

class Box:
    shared = 0
    def __init__(self, value):
        self.value, self.__hidden = value, 1
    @property
    def twice(self):
        return 2 * self.value
    @ck.tile_function
    def clip(self, x):
        if x > self.value:
            self.__hidden = -self.__hidden
            return self.value
        return x * self.__hidden

class Tagged(list):
    tag = 0

@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: int = 0

def count(by=None):
    global tally
    tally = 0 if by is None else (tally + by) % 97
    return tally

def same(a, b):
    return a is b

def steps(x):
    yield x
    yield x + 1

def program(t, n):
    a, b, c, items, named = t, 3, n, [0, 8], {"x": -1, "w0": 4, "w1": 5}
    ring, box, other, tagged = collections.deque([1, 2]), Box(5), Box(6), Tagged([7])
    STATE.value = Box.shared = tagged.tag = count()
    point, pair, chosen, rest = Point(1), Pair(2, t), Box(4), iter([3, 1, 4, 1, 5])
    keyed = {Box(9): 0}

    def bump(by):
        nonlocal c
        c = (c + by) % 61
        return c
"""
PLACES = [
    "a",
    "b",
    "c",
    "items[0]",
    "items[-1]",
    "named['x']",
    "ring[1]",
    "box.value",
    "other.value",
]
PLACES += ["tagged[0]", "tagged.tag", "STATE.value", "Box.shared", "[*keyed][0].value"]
READS = ["point.x", "point.y", "pair.right", "box.twice", "chosen.value", "count(0)", "ring[0]"]


class Writer:
    def __init__(self, seed):
        self.rng, self.loops = random.Random(seed), 0
        # With the greater, products pass 32 bits, and stay within 64.
        self.limit, self.product = self.rng.choice([(199, 251), (1_000_003, 2**31 + 11)])
        #: Whether it writes what staging may have to refuse.
        self.is_daring = self.rng.random() < 0.25

    def number(self, names, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.25:
            literal = rng.choice([rng.randint(-9, 16), rng.randint(0, self.limit)])
            return rng.choice([*PLACES, *READS, *names, *names, *[f"({literal})"] * 4])
        x, y = self.number(names, depth - 1), self.number(names, depth - 1)
        usual = [
            f"({x} {rng.choice('+-&|^')} {y})",
            f"({x} {rng.choice('+-')} {y})",
            f"({x} * {y} % {self.product})",
            f"({x} // {rng.choice([-4, -3, 2, 3, 8])})",
            f"({x} % {rng.choice([-5, 4, 7, 16])})",
            f"({x} // ({y} | 1))",
            f"({x} % ({y} or 1))",
            f"({x} {rng.choice(['<<', '>>'])} {rng.choice([rng.randint(0, 3), f'{y} % 4'])})",
            f"{rng.choice(['min', 'max'])}({x}, {y})",
            f"{rng.choice(['abs', '-', '~', 'int'])}({x})",
            f"({x} {rng.choice(['and', 'or'])} {y})",
            f"({x} if {self.test(names, depth - 1)} else {y})",
            f"(({x} < {y}) + 0)",
            f"divmod({x}, 9)[{rng.randint(0, 1)}]",
            f"{rng.choice(['round', 'int', 'math.floor', 'math.ceil'])}({x} / 4 + 0.5)",
            f"sum(k * {x} for k in (1, -2))",
            f"sum(steps({x}))",
            f"(lambda p, q=2: p - q)({x}, q={y})",
            f"box.clip({x})",
            f"bump({x})",
            f"count({x})",
            f"int(np.int8(100) // (({x} % 9) + 1))",
            f"(isinstance({x}, int) + (type({y}) is float))",
        ]
        daring = [
            f'named.get(f"""w{{{self.number(names, 0)} % 2}}""", 0)',
            f"len(str({x}))",
            "(chosen is box) + 0",
            "same(chosen, other) + 0",
            "{box: 1}.get(chosen, 0)",
            "next(rest, -1)",
            f"items[{x} % 2]",
        ]
        return "(" + rng.choice(usual * 3 + daring * self.is_daring) + ")"

    def test(self, names, depth=1):
        rng = self.rng
        x, y, z = (self.number(names, depth) for _ in range(3))
        plain = f"{x} {rng.choice(['<', '<=', '==', '!=', '>', '>='])} {y}"
        others = [f"{plain} and {z}", f"not {z} or {plain}", f"{plain} < {z}", f"{z} % 3 in (0, 2)"]
        others += [f"{x} % 9 in range(1, 8, 3)", f"any([{plain}, {z} % 2])", f"({plain}) is False"]
        return rng.choice([plain, plain, plain, f"{x} % 2", *others])

    def block(self, names, depth, in_loop):
        count = self.rng.randint(1, 3)
        return ["    " + s for _ in range(count) for s in self.statement(names, depth, in_loop)]

    def statement(self, names, depth, in_loop):
        kinds = [self.assignment] * 4 + [self.jump] * 2
        kinds += [self.branch, self.branch, self.match, self.for_, self.for_, self.while_] * (
            depth > 0
        )
        return self.rng.choice(kinds)(names, depth, in_loop)

    def assignment(self, names, *_):
        rng = self.rng
        x, y = (f"{self.number(names)} % {self.limit} - 50" for _ in range(2))
        p, q = rng.sample(PLACES, 2)
        usual = [f"{p} = {x}"] * 5 + [
            f"{p}, {q} = {q}, {x}",
            f"{p} -= {self.number(names, 1)} % 7",
            f"point = dataclasses.replace(point, y={x})",
            f"pair = Pair(*({x}, {y}))",
            "ring.rotate()",
            "items.reverse()",
            f"named.update(x={x})",
            f"chosen = Box({x})",
        ]
        daring = [
            "chosen = other",
            "chosen = box",
            "chosen.value += 1",
            "items.append(1)",
            "named.pop('w0', 0)",
        ]
        return [rng.choice(usual + daring * self.is_daring)]

    def jump(self, names, _, in_loop):
        ways = [f"return {self.number(names)}"] + ["break", "continue"] * 2 * in_loop
        return [f"if {self.test(names)}:", f"    {self.rng.choice(ways)}"]

    def otherwise(self, names, depth, in_loop):
        return ["else:", *self.block(names, depth - 1, in_loop)] * (self.rng.random() < 0.4)

    def branch(self, names, depth, in_loop):
        then = self.block(names, depth - 1, in_loop)
        return [f"if {self.test(names)}:", *then, *self.otherwise(names, depth, in_loop)]

    def match(self, names, depth, in_loop):
        lines = [f"match ({self.number(names, 1)} % 4, {self.number(names, 1)} > 3):"]
        patterns = ["(0, _)", "(1 | 3, True)", "[_, False] | [2, _]", "(int(), None)", "_"]
        patterns += [f"(2, _) if {self.test(names)}", f"(m, _) if m > {self.number(names, 0)} % 3"]
        for pattern in sorted(self.rng.sample(patterns, 2), key="_".__eq__):
            body = self.block(names, depth - 1, in_loop)
            lines += ["    " + line for line in (f"case {pattern}:", *body)]
        return lines

    def counter(self, names, depth):
        self.loops += 1
        i, bound = f"i{self.loops}", f"{self.number(names, 1)} % 5"
        return i, bound, self.block([*names, i], depth - 1, True)

    def for_(self, names, depth, in_loop):
        i, bound, body = self.counter(names, depth)
        ranges = ["range(3)", "(2, t)", f"range({bound})", f"range({bound}, -3, -2)", "steps(t)"]
        ranges += [f"range(0, 16, {bound} + 4)", f"range(2, {bound}, t % 2 * 2 - 1)"]
        ranges += ["ck.static_range(2)", f"ck.unrolled(range({bound}), 2)"] + [
            "rest"
        ] * self.is_daring
        return [
            f"for {i} in {self.rng.choice(ranges)}:",
            *body,
            *self.otherwise(names, depth, in_loop),
        ]

    def while_(self, names, depth, in_loop):
        i, bound, body = self.counter(names, depth)
        if self.rng.random() < 0.5:
            otherwise = self.otherwise(names, depth, in_loop)
            return [f"{i} = 0", f"while ({i} := {i} + 1) <= {bound}:", *body, *otherwise]
        stop = [f"    {i} += 1", f"    if {i} > t % 4:", "        break"]
        return [f"{i} = 0", "while True:", *stop, *body]

    def program(self):
        body = [line for _ in range(2) for line in self.block(["t", "n"], 2, False)]
        total = " + ".join(f"{2 * i + 1} * {x}" for i, x in enumerate(PLACES + READS))
        return "\n".join([PRELUDE, *body, f"    return {total}", ""])


def check(seed, folder):
    """Gives why the program was refused, or None if it gave Python's result."""
    function = ck.tile_function(
        load_module(folder / f"program_{seed}.py", Writer(seed).program()).program
    )
    n = seed % 23 - 6
    expected = [function(t, n) for t in range(THREADS)]
    try:
        got = staged(function, n)
    except ck.TileError as error:
        # An exception of Python's own would be a fault of staging, since the program ran above.
        assert not re.match(r"\w+Error", error.message), f"seed {seed}: {error}"
        assert any(f"program_{seed}.py" in place.file for place in error.where), (
            f"seed {seed}: {error}"
        )
        return error.message
    assert got == expected, f"seed {seed}"
    return None


if __name__ == "__main__":
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder, ck.simulate("gfx942"):
        for seed in range(*map(int, sys.argv[1:])):
            try:
                refusal = check(seed, Path(folder))
            except AssertionError as error:
                print(refusal := f"WRONG: {error}", flush=True)
            outcomes[re.sub(r"`.*?`", "`...`", refusal or "agreed")[:70]] += 1
    print(*(f"{count:6} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
