"""A Llama model of `transformers` on our kernels: it generates, and takes a few training steps.

    pip install torch transformers
    python examples/models/language_model.py                     # on the GPU
    python examples/models/language_model.py --simulate gfx1100  # on the CPU, for five minutes

It downloads SmolLM2-135M-Instruct, of 270 MB, and compares tokens and losses with torch's.
"""

import argparse
import copy
import time
from contextlib import nullcontext

import torch
import transformers
from transformers.masking_utils import sdpa_mask

import cktile_jit as ck
import cktile_jit.torch as ours

QUESTIONS = "What is the capital of France?", "Count from one to ten in words, please."
LESSONS = (
    "A wave on CDNA has 64 lanes.",
    "On RDNA a wave has 32 lanes, and tiles live in registers.",
)


def attention(module, query, key, value, attention_mask, dropout=0.0, scaling=None, **_):
    """`transformers` leaves out the mask where it would be just the causal one."""
    is_causal = attention_mask is None and query.shape[2] > 1
    out = ours.scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, is_causal, scale=scaling, enable_gqa=True
    )
    return out.transpose(1, 2), None


transformers.AttentionInterface.register("cktile_jit", attention)
transformers.AttentionMaskInterface.register("cktile_jit", sdpa_mask)


class Linear(torch.nn.Linear):
    def forward(self, x):
        return ours.linear(x, self.weight, self.bias)


class RMSNorm(transformers.models.llama.modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return ours.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)


def on_our_kernels(model):
    """A copy of the model with our attention, linear layers and norms."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("cktile_jit")
    for module in model.modules():
        for replacement in (Linear, RMSNorm):
            if type(module) is replacement.__base__:
                module.__class__ = replacement
    return model


def generate(model, prompts, count, autocast, report):
    def report_token(tokens, scores):
        report(f"token {tokens.shape[1] - length + 1} of {count}")
        return scores

    length = prompts["input_ids"].shape[1]
    with autocast:
        tokens = model.eval().generate(
            **prompts, max_new_tokens=count, do_sample=False, logits_processor=[report_token]
        )
    return tokens[:, length:]


def train(model, batch, steps, autocast, report, cross_entropy):
    optimiser, losses = torch.optim.SGD(model.train().parameters(), lr=0.002), []
    # Padding is on the left, so a token is a label if the one before it is no padding.
    labels = batch["input_ids"][:, 1:].masked_fill(batch["attention_mask"][:, :-1] == 0, -100)
    for step in range(steps):
        with autocast:
            logits = model(**batch, use_cache=False).logits
            loss = cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        report(f"step {step + 1} of {steps}: loss {losses[-1]:.4f}")
    return losses


def compare(model, prompts, batch, count, steps, dtype):
    """The tokens and losses of a float32 model under autocast: on our kernels, and on torch's."""
    start, results = time.monotonic(), []
    autocast = nullcontext() if dtype == torch.float32 else torch.autocast(model.device.type, dtype)
    contenders = (
        ("cktile_jit", on_our_kernels(model), ours.cross_entropy),
        ("torch", model, torch.nn.functional.cross_entropy),
    )
    for name, each, cross_entropy in contenders:

        def report(text, name=name):
            print(f"{time.monotonic() - start:6.1f} s  {name}, {text}", flush=True)

        tokens = generate(each, prompts, count, autocast, report)
        results.append((tokens, train(each, batch, steps, autocast, report, cross_entropy)))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random", action="store_true", help="seeded weights; use --dtype float32")
    parser.add_argument("--simulate", metavar="TARGET", help="such as gfx942 or gfx1100")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    if not options.simulate and not torch.cuda.is_available():
        parser.error("torch finds no GPU; pass --simulate gfx942")
    device, kind = "cpu" if options.simulate else "cuda", transformers.AutoModelForCausalLM

    torch.manual_seed(0)
    if options.random:
        model = kind.from_config(transformers.AutoConfig.from_pretrained(options.model))
    else:
        model = kind.from_pretrained(options.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    prompts, batch = (
        tokenizer(list(each), padding=True, return_tensors="pt").to(device)
        for each in (texts, LESSONS)
    )

    sizes = options.tokens, options.steps, getattr(torch, options.dtype)
    with ck.simulate(options.simulate, checks=False) if options.simulate else nullcontext():
        found, expected = compare(model.to(device, torch.float32), prompts, batch, *sizes)
    for question, answer in zip(QUESTIONS, tokenizer.batch_decode(found[0]), strict=True):
        print(question, repr(answer))
    assert torch.equal(found[0], expected[0]), tokenizer.batch_decode(expected[0])
    torch.testing.assert_close(found[1], expected[1], rtol=0.02, atol=0)
    print("The tokens are torch's, and the losses are within 2% of torch's.")


if __name__ == "__main__":
    main()
