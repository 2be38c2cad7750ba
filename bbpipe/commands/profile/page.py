"""Renders one HTML page about a profiled run. The page loads no other file and runs no script."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import cycle, pairwise
from operator import attrgetter

from bbpipe.display.base import summary
from bbpipe.pipeline.quantities import format_bytes, format_rate, format_seconds
from bbpipe.runner.report import Progress, Report

Points = list[tuple[float, float]]
WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 1100, 220, 80, 10, 24
MAX_POINTS = 600
_COLOURS = ("#0b7285", "#e8590c", "#5f3dc4", "#2b8a3e", "#c2255c", "#868e96", "#f59f00", "#1c7ed6")
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #212529; max-width: 1100px; margin: 2em auto; padding: 0 1em }
svg { max-width: 100%; height: auto } h2 { margin: 1.4em 0 .3em } h3 { margin: 1em 0 .2em } p { margin: .2em 0 }
table { border-collapse: collapse } td, th { padding: .2em .9em; text-align: right; border-bottom: 1px solid #dee2e6 }
td:first-child, th:first-child { text-align: left } .legend span { margin-right: 1.2em } .error { color: #c92a2a }
"""


def page(report: Report, history: Sequence[Progress], flame_graphs: Mapping[str, str]) -> str:
    history = history[:: len(history) // MAX_POINTS + 1]
    rates = {
        name: [(b.seconds, (count(b) - count(a)) / max(1e-3, b.seconds - a.seconds)) for a, b in pairwise(history)]
        for name, count in (
            ("cluster data", attrgetter("bytes")),
            ("read from the source", attrgetter("received_bytes")),
        )
    }
    fills: dict[str, Points] = {}
    for progress in history:
        for ring in progress.rings:
            if not ring.name.endswith("-done"):
                fills.setdefault(f"into {ring.name}", []).append((progress.seconds, ring.fill))
    lines = [f"<p>{escape(line)}</p>" for line in summary(report)] if report.ok else []
    lines += [f'<p class="error">error: {escape(problem.message)}</p>' for problem in report.errors]
    cpu_seconds = {stage.name: stage.cpu_seconds for stage in report.stages}
    busiest_first = sorted(flame_graphs, key=lambda name: -cpu_seconds.get(name, 0))
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><title>bbpipe profile</title>',
            f"<style>{_STYLE}</style>",
            f"<h1>bbpipe profile{f': {escape(report.path)}' if report.path else ''}</h1>",
            *lines,
            f"<h2>Throughput</h2>{_chart(rates, None, format_rate)}",
            "<h2>Ring fill</h2><p>A ring that stays full feeds a stage that is too slow.</p>",
            _chart(fills, 1, lambda share: f"{share:.0%}"),
            f"<h2>Stages</h2>{_stage_table(report)}",
            "<h2>Flame graphs</h2>",
            "<p>Width is time on a CPU, or in its queue. A system call counts for the function that made it.</p>",
            *(f"<h3>{escape(name)}</h3>{flame_graphs[name]}" for name in busiest_first),
            "</html>",
        ]
    )


def _stage_table(report: Report) -> str:
    header = "".join(
        f"<th>{name}</th>" for name in ("stage", "bytes", "CPU", "busy", "starved", "blocked", "per CPU-second")
    )
    rows = []
    for stage in report.stages:
        times = (stage.cpu_seconds, stage.busy_seconds, stage.starved_seconds, stage.blocked_seconds)
        efficiency = format_bytes(stage.bytes / stage.cpu_seconds) if stage.bytes and stage.cpu_seconds else ""
        cells = [stage.name, format_bytes(stage.bytes), *(f"{seconds:.2f} s" for seconds in times), efficiency]
        rows.append("".join(f"<td>{escape(cell)}</td>" for cell in cells))
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in [header, *rows]) + "</table>"


def _chart(lines: Mapping[str, Points], top: float | None, label: Callable[[float], str]) -> str:
    points = [point for line in lines.values() for point in line]
    if not points:
        return "<p>There is nothing to draw.</p>"
    end_seconds, top = max(x for x, _ in points) or 1, top or max(y for _, y in points) or 1

    def place(seconds: float, value: float) -> tuple[float, float]:
        x = LEFT + (WIDTH - LEFT - 40) * seconds / end_seconds
        return round(x, 1), round(HEIGHT - BOTTOM - (HEIGHT - BOTTOM - TOP) * value / top, 1)

    parts, legend = [], []
    for step in (0, 0.25, 0.5, 0.75, 1):
        x, y = place(step * end_seconds, step * top)
        parts += [
            f'<line x1="{LEFT}" x2="{WIDTH - 40}" y1="{y}" y2="{y}" stroke="#dee2e6"/>',
            f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{label(step * top)}</text>',
            f'<text x="{x}" y="{HEIGHT - 4}" text-anchor="middle">{format_seconds(step * end_seconds)}</text>',
        ]
    for (name, line), colour in zip(lines.items(), cycle(_COLOURS)):
        path = " ".join("{},{}".format(*place(*point)) for point in line)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        legend.append(f'<span style="color:{colour}">━ {escape(name)}</span>')
    drawing = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" font-size="12" role="img">{"".join(parts)}</svg>'
    return f'{drawing}<p class="legend">{"".join(legend)}</p>'
