"""Draw the manual's pictures again: `python docs/images/remake.py`."""

import runpy
from pathlib import Path

import numpy as np

import cktile_jit as ck


def pictures() -> dict[str, ck.Picture]:
    mfma = next(op for op in ck.mma_ops("gfx950") if op.name == "v_mfma_f32_16x16x32_f16")
    copy = ck.coalesced_distribution((64, 64), ck.float16, waves=4, warp_size=64)
    access = {"dtype": ck.float16, "target": "gfx942", "read": mfma.a}
    products = {
        target: ck.WaveWiseMma(ck.float16, ck.float16, ck.float32, (16, 16, 16), target=target)
        for target in ("gfx942", "gfx1100")
    }
    a = np.empty((4096, 4096), ck.bfloat16)
    with ck.dry_run("gfx942") as run:
        ck.ops.matmul(a, a.T, block=(256, 256, 64))
    lesson = runpy.run_path(str(Path(__file__).parents[2] / "examples/tutorial/09_ping_pong.py"))
    return {
        **{f"loop_{name}": picture for name, picture in lesson["timelines"].items()},
        **{
            f"operand_{target}": ck.draw(mma.a, title=f"A of a 16 x 16 x 16 product on {target}")
            for target, mma in products.items()
        },
        "timeline": ck.draw(run.launches[0].report().timing),
        "distribution": ck.draw(copy),
        "instruction": ck.draw(mfma),
        "lds_plain": ck.draw(ck.make_padded_descriptor((16, 64), pad=0), **access),
        "lds_swizzled": ck.draw(ck.make_swizzled_descriptor((16, 64), ck.float16), **access),
    }


if __name__ == "__main__":
    for name, picture in pictures().items():
        picture.save(Path(__file__).with_name(f"{name}.svg"))
