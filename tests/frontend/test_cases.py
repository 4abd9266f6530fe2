import dataclasses

import pytest

from tests.support.programs import assert_as_python

pytestmark = pytest.mark.usefixtures("one_target")


@dataclasses.dataclass
class Point:
    x: int
    y: int


def values(t, n):
    match t % 7:
        case 0:
            found = 10
        case 1 | 2 as small:
            found = small
        case other if other > n - 3:
            found = -other
        case _:
            found = 30
    return found


def flags(t, n):
    match (t > n, t % 2):
        case (True, True):
            return 1
        case (True, 1) if t < 30:
            return 2
        case (False, None):
            return 3
        case (bool(), int(odd)):
            return 4 + odd
    return 0


def structures(t, n):
    x = 100
    match {"at": Point(t % 3, t % 4), "rest": [1, t]}:
        case {"missing": x}:
            return x
        case {"at": Point(0, x) | Point(x, 0), **rest} if x > 1:
            return x + rest["rest"][1]
        case {"at": Point(y=3), "rest": [_, *tail]}:
            return -tail[0]
        case float():
            return -1000
    return x


def jumping(t, n):
    total = 0
    for i in range(9):
        match (i + t) % 6:
            case 0:
                continue
            case 5 if i > 3:
                break
        total += i
    return total


@pytest.mark.parametrize("function", [values, flags, structures, jumping])
def test_match_is_pythons(function):
    assert_as_python(function)
