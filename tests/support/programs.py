"""Runs a scalar function in every thread of a block, to compare with what plain Python gives."""

import importlib.util
import inspect
import re
from contextlib import contextmanager

import numpy as np
import pytest

import cktile_jit as ck

THREADS = 64


@ck.tile_kernel
def apply_kernel(out, n, *, function):
    t = ck.thread_id()
    ck.store_scalar(out, t, ck.cast(function(t, n), out.dtype))


def staged(function, n=7, dtype=np.int64):
    """`function(thread, n)` for each thread: the first differs between lanes, and `n` does not."""
    out = np.zeros(THREADS, dtype)
    apply_kernel[1, THREADS](out, n, function=function)
    return out.tolist()


def assert_as_python(function, n=7, dtype=np.int64):
    function = ck.tile_function(function)
    assert staged(function, n, dtype) == [function(t, n) for t in range(THREADS)]


def load_module(path, source):
    path.write_bytes(source if isinstance(source, bytes) else source.encode())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def refused(pattern, function):
    """Expect a TileError that matches, at the line of `function` that ends in `# here`."""
    with pytest.raises(ck.TileError) as caught:
        yield
    assert re.search(pattern, caught.value.message), caught.value
    lines, first = inspect.getsourcelines(inspect.unwrap(function))
    (marked,) = (first + i for i, line in enumerate(lines) if line.rstrip().endswith("# here"))
    assert f"{inspect.getfile(inspect.unwrap(function))}:{marked}" in str(caught.value)


def assert_refused(pattern, function):
    with refused(pattern, function):
        staged(ck.tile_function(function))
