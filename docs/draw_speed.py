"""Draws docs/speed.svg from the table in performance.md: `python docs/draw_speed.py [output]`."""

import math
import sys
from pathlib import Path

PEERS = {"jax": "#1b5a9b", "tokamax": "#d98a1f", "FA3": "#3a8f5a"}
LABELS = {"jax": "jax.nn", "FA3": "FlashAttention-3"}
# In pixels: where a ratio of 1 lies, a doubling, a bar, and the space above the first one.
AXIS, OCTAVE, BAR, TOP = 230, 125, 11, 58


def speed_ups() -> dict[str, dict[str, float]]:
    text = Path(__file__).with_name("performance.md").read_text()
    table = text[text.index("| Workload |") :].split("\n\n")[0]
    header, _, *rows = ([x.strip(" *") for x in line.split("|")] for line in table.splitlines())
    records = (dict(zip(header, row, strict=True)) for row in rows)
    return {
        row["Workload"]: {x: float(row[x]) / float(row["Ours"]) for x in PEERS if row[x] != "-"}
        for row in records
    }


def bar(y: int, ratio: float, colour: str) -> str:
    length = round(OCTAVE * math.log2(ratio))
    label_x, anchor = (AXIS + length + 4, "start") if ratio >= 1 else (AXIS + length - 4, "end")
    return (
        f'<rect x="{AXIS + min(length, 0)}" y="{y}" width="{max(abs(length), 1)}" '
        f'height="{BAR - 1}" fill="{colour}"/>'
        f'<text x="{label_x}" y="{y + BAR - 2}" font-size="10" text-anchor="{anchor}">'
        f"{ratio:.2f}x</text>"
    )


def main() -> None:
    title = "The peer's time over ours on an H100. Left of the line, the peer is faster."
    lines, y = [f'<text x="12" y="20">{title}</text>'], TOP
    for place, (peer, colour) in enumerate(PEERS.items()):
        x, label = AXIS + 100 * place, LABELS.get(peer, peer)
        lines.append(f'<text x="{x}" y="42" fill="{colour}">&#9632; {label}</text>')
    for workload, ratios in speed_ups().items():
        lines.append(f'<text x="12" y="{y + BAR * len(ratios) // 2 + 4}">{workload}</text>')
        for peer, ratio in ratios.items():
            lines.append(bar(y, ratio, PEERS[peer]))
            y += BAR
        y += 7
    picture = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{y + 4}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        *lines,
        f'<path d="M{AXIS} {TOP - 6}V{y}" stroke="black"/>',
        "</svg>\n",
    ]
    output = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("speed.svg")
    output.write_text("\n".join(picture))


if __name__ == "__main__":
    main()
