"""torch and CuPy on a GPU: the real ones on a card, and their mocks on the stand-in."""

import pytest

from tests.support import wheels


@pytest.fixture(params=[wheels.ON_CARD, wheels.ON_STAND_IN])
def place(request):
    return request.param


def _library(name, place, request, site):
    if place == "card":
        yield pytest.importorskip(name)
    else:
        with wheels.imported(name, site, request.getfixturevalue("stand_in")) as mock:
            yield mock


@pytest.fixture
def torch(place, request, tmp_path):
    yield from _library("torch", place, request, tmp_path)


@pytest.fixture
def cupy(place, request, tmp_path):
    yield from _library("cupy", place, request, tmp_path)
