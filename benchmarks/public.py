"""Attention as public JAX models call it: their shapes, dtypes and masks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Hiding(NamedTuple):
    summary: str
    # From B, T and S.
    mask: Callable[[int, int, int], np.ndarray]


def _lengths(b: int, s: int) -> np.ndarray:
    return np.random.default_rng(0).integers(s // 2, s + 1, (b, 1, 1, 1))


def _padded(b: int, _: int, s: int) -> np.ndarray:
    return np.arange(s) < _lengths(b, s)


def _written(b: int, t: int, s: int) -> np.ndarray:
    """A cache under left padding. One query finds it 3/4 full, and a prompt finds it empty."""
    last = np.arange(t)[:, None] + (3 * s // 4 if t == 1 else 0)
    first = np.minimum((s - _lengths(b, s)) * last[-1] // s, last)
    return (first <= np.arange(s)) & (np.arange(s) <= last)


def _in_two_steps(_: int, t: int, s: int) -> np.ndarray:
    return (np.arange(s) * 2 // s <= np.arange(t)[:, None] * 2 // t)[None, None]


def _after_a_prefix(_: int, t: int, s: int) -> np.ndarray:
    """The robot's state sees the prefix and itself, and its actions see everything."""
    return (np.arange(s) <= np.where(np.arange(t) > 0, s, s - t)[:, None])[None, None]


MASKS = {
    "keys": Hiding("a mask by key", _padded),
    "pairs": Hiding(
        "padding as a mask `[B, 1, T, S]`", lambda b, t, s: _padded(b, t, s).repeat(t, 2)
    ),
    "cache": Hiding("a mask over a left-padded cache", _written),
    "span": Hiding(
        "a mask that keeps 11/16 of the keys",
        lambda b, t, s: (abs(np.arange(s) * 16 // s - 6) <= 5).reshape(1, 1, 1, s),
    ),
    "steps": Hiding("a mask `[T, S]` of two time steps", _in_two_steps),
    "prefix": Hiding("a mask `[T, S]`", _after_a_prefix),
}


def _forward(layers: int, **options: Any) -> dict[str, Any]:
    return {"inference": True, "caches": layers} | options


_F32 = {"dtype": "float32"}
# By name: the model, B, T, S, N, K and D, and the options.
CALLS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "gemma-chat": ("Gemma 3 1B", (1, 1, 4096, 4, 1, 256), _forward(26, hides="cache")),
    "qwen-rollout": ("Qwen3 0.6B", (16, 1, 1536, 16, 8, 128), _forward(8, hides="cache")),
    "qwen-prefill": ("Qwen3 0.6B", (4, 256, 1280, 16, 8, 128), _forward(8, hides="cache")),
    "gpt2-sampling": ("GPT-2", (8, 1, 1024, 12, 12, 64), _forward(12, hides="cache", **_F32)),
    "bert": ("BERT base", (32, 128, 128, 12, 12, 64), {"hides": "keys", **_F32}),
    "t5-cross": ("T5 base", (128, 114, 512, 12, 12, 64), {"hides": "pairs"}),
    "vit-one-image": ("ViT-B/16", (1, 197, 197, 12, 12, 64), _forward(12, **_F32)),
    "siglip": ("SigLIP So400m", (64, 256, 256, 16, 16, 72), {}),
    "siglip-head": ("SigLIP So400m", (256, 1, 256, 16, 16, 72), _F32),
    "swin": ("Swin-T", (4096, 49, 49, 3, 3, 32), {"bias": True}),
    "vivit-time": ("ViViT", (1568, 16, 16, 12, 12, 64), _F32),
    "detr-cross": ("DETR", (8, 100, 1764, 8, 8, 32), {"hides": "keys", **_F32}),
    "sd-cross": ("Stable Diffusion 1.5", (2, 4096, 77, 8, 8, 40), _forward(5)),
    "sd-vae": ("Stable Diffusion's VAE", (1, 4096, 4096, 1, 1, 512), _forward(1)),
    "flux": ("FLUX.1", (1, 4608, 4608, 24, 24, 128), _forward(1)),
    "whisper-encoder": ("Whisper large", (1, 1500, 1500, 20, 20, 64), _forward(8)),
    "whisper-cross": ("Whisper large", (1, 1, 1500, 20, 20, 64), _forward(32)),
    "whisper-self": ("Whisper large", (16, 1, 448, 20, 20, 64), _forward(8, hides="cache")),
    "msa-rows": ("AlphaFold 2", (508, 256, 256, 8, 8, 32), _forward(1, hides="keys", bias=True)),
    "msa-columns": ("AlphaFold 2", (256, 508, 508, 8, 8, 32), _forward(2, hides="keys")),
    "templates": ("AlphaFold 2", (65536, 1, 4, 4, 4, 16), _forward(2, hides="keys", **_F32)),
    "atoms": ("AlphaFold 3", (192, 32, 128, 4, 4, 32), _forward(3, hides="keys", **_F32)),
    "octo": ("Octo base", (1, 690, 690, 12, 12, 64), _forward(12, hides="steps", **_F32)),
    "pi0-prefix": ("pi0", (1, 816, 816, 8, 1, 256), _forward(18, hides="pairs")),
}
