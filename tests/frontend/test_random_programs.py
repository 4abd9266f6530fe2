import pytest

from tests.support.random_programs import Writer, check


@pytest.mark.parametrize("seed", range(60))
def test_a_program_gives_pythons_result_or_is_refused(seed, one_target, tmp_path):
    refusal = check(seed, tmp_path)
    assert refusal is None or Writer(seed).is_daring, refusal
