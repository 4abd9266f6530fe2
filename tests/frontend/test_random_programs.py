"""Random programs of branches, loops, jumps and integer arithmetic give what Python gives."""

import random

import pytest

from tests.support.programs import assert_as_python, load_module

PLACES = ["a", "b", "c", "items[0]", "items[1]", "named['x']"]


class Writer:
    def __init__(self, seed):
        self.rng, self.loops = random.Random(seed), 0

    def number(self, names, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.25:
            return rng.choice([*PLACES, *names, str(rng.randint(-9, 16))])
        x, y = self.number(names, depth - 1), self.number(names, depth - 1)
        return rng.choice(
            [
                f"({x} + {y})",
                f"({x} - {y})",
                f"({x} * {y} % 251)",
                f"({x} // {rng.choice([-4, -3, 2, 3, 8])})",
                f"({x} % {rng.choice([-5, 4, 7, 16])})",
                f"({x} // ({y} | 1))",
                f"({x} % {y} if {y} else 0)",
                f"({x} {rng.choice('&|^')} {y})",
                f"({x} {rng.choice(['<<', '>>'])} {rng.randint(0, 3)})",
                f"{rng.choice(['min', 'max'])}({x}, {y})",
                f"abs({x})",
                f"(-{x})",
                f"(~{x})",
                f"({x} {rng.choice(['and', 'or'])} {y})",
                f"({x} if {self.test(names, depth - 1)} else {y})",
                f"(({x} < {y}) + 0)",
            ]
        )

    def test(self, names, depth=1):
        x, y, z = (self.number(names, depth) for _ in range(3))
        plain = f"{x} {self.rng.choice(['<', '<=', '==', '!=', '>', '>='])} {y}"
        others = [f"{plain} and {z}", f"not {z} or {plain}", f"{plain} < {z}", f"{z} % 3 in (0, 2)"]
        return self.rng.choice([plain, plain, *others])

    def block(self, names, depth, in_loop):
        count = self.rng.randint(1, 3)
        return ["    " + s for _ in range(count) for s in self.statement(names, depth, in_loop)]

    def statement(self, names, depth, in_loop):
        rng = self.rng
        kinds = ["set", "set", "leave"] + ["if", "for", "while"] * (depth > 0)
        kind = rng.choice(kinds)
        if kind == "set":
            return [f"{rng.choice(PLACES)} = {self.number(names)} % 199 - 50"]
        if kind == "leave":
            ways = [f"return {self.number(names)}"] + ["break", "continue"] * 2 * in_loop
            return [f"if {self.test(names)}:", f"    {rng.choice(ways)}"]
        otherwise = ["else:", *self.block(names, depth - 1, in_loop)] * (rng.random() < 0.4)
        if kind == "if":
            return [f"if {self.test(names)}:", *self.block(names, depth - 1, in_loop), *otherwise]
        self.loops += 1
        i, bound = f"i{self.loops}", f"{self.number(names, 1)} % 5"
        body = self.block([*names, i], depth - 1, True)
        if kind == "for":
            ranges = ["range(3)", "(2, 5)", f"range({bound})", f"range({bound}, -3, -2)"]
            ranges += [f"range(0, 16, {bound} + 4)", f"range(2, {bound}, t % 2 * 2 - 1)"]
            return [f"for {i} in {rng.choice(ranges)}:", *body, *otherwise]
        if rng.random() < 0.5:
            return [f"{i} = 0", f"while {i} < {bound}:", f"    {i} += 1", *body, *otherwise]
        stop = [f"    {i} += 1", f"    if {i} > t % 4:", "        break"]
        return [f"{i} = 0", "while True:", *stop, *body]

    def program(self):
        start = ["def program(t, n):", "    a, b, c, items, named = t, 3, n, [0, 8], {'x': -1}"]
        body = [line for _ in range(2) for line in self.block(["t", "n"], 2, False)]
        total = " + ".join(f"{3**i} * {place}" for i, place in enumerate(PLACES))
        return "\n".join([*start, *body, f"    return {total}", ""])


@pytest.mark.parametrize("seed", range(60))
def test_program(seed, one_target, tmp_path):
    module = load_module(tmp_path / "program.py", Writer(seed).program())
    assert_as_python(module.program, n=seed % 23 - 6)
