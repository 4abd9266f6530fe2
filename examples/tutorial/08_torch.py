"""A kernel on torch tensors, and as an operator that `torch.compile` traces through."""

import torch

import cktile_jit as ck

TILE = (8, 256)


@ck.tile_kernel
def swiglu_kernel(gate, up, out):
    spread = ck.coalesced_distribution(TILE, gate.dtype, waves=4)
    origin = (ck.block_id(0) * TILE[0], ck.block_id(1) * TILE[1])

    def window(array):
        return ck.make_tile_window(ck.make_naive_tensor_view(array), TILE, origin, spread)

    g, u = (ck.load_tile(window(array)).astype(ck.float32) for array in (gate, up))
    ck.store_tile(window(out), (g / (1 + ck.exp(-g)) * u).astype(out.dtype))


def grid(gate, up, out):
    return ck.ceil_div(out.shape[0], TILE[0]), ck.ceil_div(out.shape[1], TILE[1])


# Tensors are passed as they are, strided ones too. On a GPU nothing is copied, and the launch goes
# on torch's current stream. ROCm builds of torch call their GPUs "cuda" as well.
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
gate, up = torch.randn(20, 1200, dtype=torch.bfloat16, device=device).chunk(2, dim=1)
expected = torch.nn.functional.silu(gate) * up

out = torch.empty_like(gate)
swiglu_kernel.launch(grid(gate, up, out), gate, up, out)
torch.testing.assert_close(out, expected)

# A launch breaks `torch.compile`'s graph. An operator that says what it writes does not.
swiglu_op = ck.register_torch_op("tutorial::swiglu", swiglu_kernel, grid=grid, writes="out")


@torch.compile(fullgraph=True, backend="aot_eager")  # This back end needs no C++ compiler.
def swiglu(gate, up):
    out = torch.empty_like(gate)
    swiglu_op(gate, up, out)
    return out


torch.testing.assert_close(swiglu(gate, up), expected)
print(f"SwiGLU in bfloat16 matches torch on {device}, launched directly and under torch.compile.")
