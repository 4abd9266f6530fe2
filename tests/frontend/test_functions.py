import numpy as np
import pytest

import cktile_jit as ck
from tests.support.programs import assert_as_python, assert_refused, load_module, staged

pytestmark = pytest.mark.usefixtures("one_target")

SOURCE = '''def function(t, n):
    """Größe:
at the margin."""
    if t > n:
        return t - n
    return 0
'''


@pytest.mark.parametrize(
    "encoded",
    [
        SOURCE.replace("\n", "\r\n").encode(),
        SOURCE.replace("    ", "\t").encode(),
        SOURCE.encode("utf-8-sig"),
        ("# coding: latin-1\n" + SOURCE).encode("latin-1"),
        SOURCE.rstrip().encode(),
    ],
    ids=["crlf", "tabs", "bom", "latin-1", "no final newline"],
)
def test_source_as_editors_save_it(encoded, tmp_path):
    assert_as_python(load_module(tmp_path / "saved.py", encoded).function)


def test_a_file_edited_after_import_changes_nothing(tmp_path):
    function = ck.tile_function(load_module(tmp_path / "edited.py", SOURCE).function)
    (tmp_path / "edited.py").write_text(SOURCE.replace("t - n", "t + n + 1"))
    assert_as_python(function)


def test_lambdas_on_one_line_are_told_apart():
    for function in (lambda t, n: 1 if t else 2, lambda t, n: (lambda: 3 if t else 4)()):
        assert_as_python(function)


def test_methods_defaults_and_recursion_at_jit_time():
    class Scaler:
        factor = 3

        @ck.tile_function
        def scale(self, x, times=2, *, floor=5):
            x = max(x, floor) * self.factor
            return self.scale(x, times - 1) if times > 1 else x

    assert_as_python(lambda t, n: Scaler().scale(t))


def test_a_function_inside_a_kernel_may_be_marked_too():
    def function(t, n):
        @ck.tile_function
        def clamp(x):
            if x > n:
                return n
            return x

        @ck.tile_function
        def double(x):
            return 2 * x

        class Folder:
            @ck.tile_function
            def fold(self, x):
                return -x if x % 3 else x

        return Folder().fold(double(clamp(t)))

    assert_as_python(function)


def test_python_that_needs_no_staging_runs_as_it_is():
    def function(t, n):
        from math import prod

        first, *rest = [t + i for i in range(3)]
        table: dict = {name: len(name) for name in ("a", "bcd")}
        match table:
            case {"bcd": size} if (doubled := 2 * size) > 1:
                first += doubled
        del table
        return first + prod(rest)

    assert_as_python(function)


def test_without_source_the_error_says_so():
    scope = {}
    exec("def function(t, n):\n    return t", scope)
    with pytest.raises(ck.TileError, match="kept no source for `function`"):
        staged(ck.tile_function(scope["function"]))


def trying(t, n):
    try:  # here
        return t
    except ValueError:
        return 0


def yielding(t, n):
    yield t  # here


def assigning_a_global(t, n):
    global SOURCE  # here
    SOURCE = t


def assigning_in_an_operand(t, n):
    return t and (x := n) + x  # here


def misspelling(t, n):
    return t.as_type(ck.float32)  # here


@pytest.mark.parametrize(
    "function, pattern",
    [
        (trying, "unsupported Python.*`try`"),
        (yielding, "unsupported Python.*`yield`"),
        (assigning_a_global, "unsupported Python.*`global`"),
        (assigning_in_an_operand, "unsupported Python.*`:=`"),
        (misspelling, "AttributeError.*as_type"),
    ],
)
def test_refusals(function, pattern):
    assert_refused(pattern, function)


def test_refused_syntax_shows_none_of_the_rewriters_frames():
    @ck.tile_kernel
    def kernel():
        for _ in range(2):
            with open("file"):
                pass

    with pytest.raises(ck.TileError, match="cannot use") as caught:
        kernel.compile(target="gfx942")
    assert not [entry for entry in caught.traceback if entry.path.name == "rewrite.py"]


def test_len_of_an_array_is_its_first_length():
    def rows_and_axes(array):
        return len(array), len(array.shape)

    @ck.tile_kernel
    def kernel(x, out):
        for place, length in enumerate((len(x), *rows_and_axes(x))):
            ck.store_scalar(out, place, length)

    out = np.zeros(3, np.int32)
    for rows in (5, 7):
        kernel[1](np.zeros((rows, 3)), out)
        assert out.tolist() == [rows, rows, 2]
    with pytest.raises(ck.TileError, match=r"0-D array .* has no length"):
        kernel[1](np.zeros(()), out)
