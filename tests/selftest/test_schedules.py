import numpy as np

import cktile_jit as ck
from cktile_jit.selftest.inputs import Inputs
from cktile_jit.selftest.schedules import attention_checks, product_checks

TARGET = ck.get_target("gfx942")


def test_the_products_reach_every_schedule_of_the_family():
    checks = list(product_checks(TARGET, Inputs()))
    assert {check.name.split()[0] for check in checks} == {"ping_pong", "interleaved", "lockstep"}
    out, a, b, a_scale, b_scale = checks[-1].arguments
    with ck.simulate(TARGET):
        checks[-1].launch(*checks[-1].arguments)
    (n, k), whole = b.shape, np.ones((128, 128))
    scaled = a * np.kron(a_scale, whole[:1])[:, :k], b.T * np.kron(b_scale, whole)[:k, :n]
    np.testing.assert_array_equal(out, np.matmul(*scaled))


def test_attention_gets_the_tile_of_a_large_launch():
    *_, check = attention_checks(TARGET, Inputs())
    with ck.dry_run(TARGET) as run:
        check.launch(*check.arguments)
    assert run.launches[0].kernel.block_size == 8 * 64
