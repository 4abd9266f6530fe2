"""The example of a language model, on a tiny one with random weights."""

import pytest

import cktile_jit as ck
from tests.examples.scripts import example

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    "name, dtype, tolerance", [("gfx942", torch.float32, 1e-3), ("gfx1201", torch.float16, 0.02)]
)
def test_tokens_and_losses_are_torchs(name, dtype, tolerance, capsys):
    transformers = pytest.importorskip("transformers")  # Here, only one worker pays for it.
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, pad_token_id=0)
    mask = torch.arange(9) >= torch.tensor([[0], [4]])
    batch = {"input_ids": torch.randint(3, 96, (2, 9)) * mask, "attention_mask": mask.long()}
    model = transformers.LlamaForCausalLM(config)
    with ck.simulate(name) as run:
        found, expected = example("models/language_model").compare(model, batch, batch, 3, 3, dtype)

    assert torch.equal(found[0], expected[0])
    assert found[1] == pytest.approx(expected[1], abs=tolerance) and found[1][2] < found[1][0] - 0.5
    assert {"forward_kernel", "dkv_kernel"} < {launch.kernel.name for launch in run.launches}
    assert "cktile_jit, step 3 of 3" in capsys.readouterr().out
