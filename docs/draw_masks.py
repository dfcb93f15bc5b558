"""Draws the pictures of masks from real attention weights: `python docs/draw_masks.py [folder]`."""

import itertools
import sys
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import mask_mods, score_mods

TOKENS, MASK_BLOCK, GAP, COLUMNS = 24, 7, 28, 4
SHADES = "#eef1f5", "#c6dbef", "#8fbbdd", "#4f93c6", "#1b5a9b"

MODIFIERS: dict[str, dict[str, Any]] = {
    "causal": {"is_causal": True},
    "window (5, 2)": {"local_window_size": (5, 2)},
    "packed, causal": {"is_causal": True, "segment_ids": np.repeat([0, 1, 2], [9, 5, 10])},
    "ALiBi, causal": {"is_causal": True, "score_mod": score_mods.alibi([0.15])},
    "prefix-LM": {"score_mod": score_mods.prefix_lm(8)},
    "T5 relative bias": {
        "score_mod": score_mods.t5_relative_bias(np.sin(np.arange(32.0))[:, None])
    },
    "dilated": {"score_mod": lambda s, b, h, q, kv: jnp.where((q - kv) % 3 == 0, s, -jnp.inf)},
    "chunks and global keys": {
        "score_mod": lambda s, b, h, q, kv: jnp.where((q // 6 == kv // 6) | (kv < 2), s, -jnp.inf)
    },
}
_CHUNKS, _FIRST = mask_mods.chunked(8), lambda b, h, q, kv: kv < 2
MASK_MODS = {
    "prefix_lm": mask_mods.prefix_lm(8),
    "chunked": _CHUNKS,
    "shared_prefix": mask_mods.shared_prefix(np.arange(TOKENS) // 6),
    "bidirectional_spans": mask_mods.bidirectional_spans(np.arange(TOKENS) % 12 // 3 % 3 > 0),
    "neighbourhood": mask_mods.neighbourhood((4, 6), 3),
    "sliding_tile": mask_mods.sliding_tile(6, 3, 4),
    "all_of: chunks, causal": mask_mods.all_of(_CHUNKS, mask_mods.prefix_lm(0)),
    "any_of: chunks, first keys": mask_mods.any_of(_CHUNKS, _FIRST),
}
PICTURES = {
    "masks.svg": MODIFIERS,
    "mask_mods.svg": {title: {"mask_mod": function} for title, function in MASK_MODS.items()},
}


def shades(options: dict[str, Any]) -> np.ndarray:
    """With equal scores and one-hot values, the output is the matrix of weights."""
    level, one_hot = np.zeros((TOKENS, 1, 1), "f"), np.eye(TOKENS, dtype="f")[:, None]
    out = fmha.dot_product_attention(level, level, one_hot, implementation="xla", **options)
    weights = np.asarray(out)[:, 0]
    return np.digitize(weights / weights.max(axis=1, keepdims=True), [1e-6, 0.2, 0.45, 0.8])


def panel(index: int, title: str, options: dict[str, Any]) -> str:
    x, y = (GAP + (TOKENS * MASK_BLOCK + GAP) * place for place in divmod(index, COLUMNS)[::-1])
    paths = dict.fromkeys(SHADES, "")
    for row, values in enumerate(shades(options)):
        column = 0
        for shade, run in itertools.groupby(values):
            width = len(list(run))
            paths[SHADES[shade]] += f"M{column} {row}h{width}v1h-{width}z"
            column += width
    drawn = "".join(f'<path fill="{fill}" d="{d}"/>' for fill, d in paths.items() if d)
    return (
        f'<text x="{x}" y="{y - 7}">{title}</text>'
        f'<g transform="translate({x} {y}) scale({MASK_BLOCK})">{drawn}</g>'
    )


def picture(panels: dict[str, Any]) -> str:
    width, height = (
        GAP + (TOKENS * MASK_BLOCK + GAP) * n for n in (COLUMNS, len(panels) // COLUMNS)
    )
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" shape-rendering="crispEdges">',
        '<rect width="100%" height="100%" fill="white"/>',
        *(panel(index, *entry) for index, entry in enumerate(panels.items())),
        "</svg>\n",
    ]
    return "\n".join(lines)


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    for name, panels in PICTURES.items():
        (folder / name).write_text(picture(panels))


if __name__ == "__main__":
    main()
