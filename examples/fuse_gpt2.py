"""Fuses the attention in the pretrained GPT-2 of transformers 4, and compares before and after.

python examples/fuse_gpt2.py                   # downloads openai-community/gpt2, about 550 MB
python examples/fuse_gpt2.py --model my/folder --prompt "Once upon a time"
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel

import jax_cudnn_fmha as fmha

PROMPT = "The river rises in the hills to the north of the town, and flows south until it reaches"

Logits = Callable[[Any, Array], Array]


def perplexity_and_continuation(
    logits_of: Logits, params: Any, prompt: list[int], tokens: int
) -> tuple[float, list[int]]:
    """The row has its final length from the start, so that one compiled program serves."""
    row, compiled = np.array([prompt + [0] * tokens], np.int32), jax.jit(logits_of)
    logits = compiled(params, row)[0, : len(prompt) - 1].astype(jnp.float32)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, row[0, 1 : len(prompt)]).mean()
    for position in range(len(prompt), row.size):
        row[0, position] = np.asarray(compiled(params, row))[0, position - 1].argmax()
    return float(jnp.exp(loss)), row[0, len(prompt) :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="the fused kernels need bfloat16, where close calls between tokens can go either way",
    )
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = FlaxGPT2LMHeadModel.from_pretrained(arguments.model, dtype=jnp.dtype(arguments.dtype))
    prompt, longest = tokenizer.encode(arguments.prompt), model.config.n_positions
    if len(prompt) < 2 or not 0 <= arguments.tokens <= longest - len(prompt):
        parser.error(f"--prompt needs at least 2 tokens, and with --tokens at most {longest}")

    def logits_of(params: Any, row: Array) -> Array:
        return model(row, params=params).logits

    print(fmha.fusion_report(logits_of, model.params, np.array([prompt], np.int32)))
    for name, function in ("before", logits_of), ("after", fmha.fuse_attention(logits_of)):
        perplexity, text = perplexity_and_continuation(
            function, model.params, prompt, arguments.tokens
        )
        print(f"{name + ':':<7} perplexity {perplexity:.3f} {tokenizer.decode(text)!r}")


if __name__ == "__main__":
    main()
