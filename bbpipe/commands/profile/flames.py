"""Renders sampled stacks as an SVG flame graph, and in speedscope's format."""

import json
import zlib
from collections import Counter
from collections.abc import Iterator
from html import escape

from bbpipe.commands.profile.spies import SAMPLES_PER_SECOND, Stacks

WIDTH, ROW_HEIGHT, LETTER_WIDTH = 1100, 18, 7.3


def flame_graph(name: str, stacks: Stacks) -> str:
    total = stacks.total()
    rows = 1 + max(map(len, stacks), default=0)
    root = f"{name}: {total} samples" if total else f"{name}: idle at every sample"
    boxes = [
        _box(root, 0, rows - 1, 1, f"{root}, at {SAMPLES_PER_SECOND} a second"),
        *_boxes(stacks, 0, rows - 2, total),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {rows * ROW_HEIGHT}" width="{WIDTH}" '
        f'font-family="monospace" font-size="12" role="img">{"".join(boxes)}</svg>'
    )


def _boxes(stacks: Stacks, left: float, row: int, total: int) -> Iterator[str]:
    callees: dict[str, Stacks] = {}
    for stack, count in stacks.items():
        if stack:
            callees.setdefault(stack[0], Counter())[stack[1:]] += count
    for frame, above in sorted(callees.items()):
        share = above.total() / total
        yield _box(frame, left, row, share, f"{frame}: {above.total()} samples, {share:.1%}")
        yield from _boxes(above, left, row - 1, total)
        left += share


def _box(text: str, left: float, row: int, share: float, tip: str) -> str:
    x, y, width = left * WIDTH, row * ROW_HEIGHT, share * WIDTH
    letters = int((width - 6) / LETTER_WIDTH)
    label = text if len(text) <= letters else f"{text[: letters - 1]}…" if letters > 2 else ""
    colour = f"hsl({zlib.crc32(text.encode()) % 45 + 5},85%,68%)"
    return (
        f'<g><title>{escape(tip)}</title><rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{ROW_HEIGHT - 1}" '
        f'fill="{colour}" stroke="white" stroke-width="0.5"/>'
        f'<text x="{x + 3:.1f}" y="{y + 13}" fill="#111">{escape(label)}</text></g>'
    )


def speedscope(name: str, stacks: Stacks) -> str:
    frames = {frame: number for number, frame in enumerate(dict.fromkeys(each for stack in stacks for each in stack))}
    profile = {
        "type": "sampled",
        "name": name,
        "unit": "seconds",
        "startValue": 0,
        "endValue": stacks.total() / SAMPLES_PER_SECOND,
        "samples": [[frames[frame] for frame in stack] for stack in stacks],
        "weights": [count / SAMPLES_PER_SECOND for count in stacks.values()],
    }
    return json.dumps(
        {
            "$schema": "https://www.speedscope.app/file-format-schema.json",
            "name": name,
            "shared": {"frames": [{"name": frame} for frame in frames]},
            "profiles": [profile],
        }
    )
