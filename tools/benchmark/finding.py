"""What a row of the benchmark gives back, and how it is judged."""

from dataclasses import dataclass, field

from benchmark.timing import Series

LIMIT_SHARE = 0.85


@dataclass(frozen=True)
class Finding:
    work: str
    ours: str
    reference: str
    result: str
    goal: str = ""
    met: bool | None = None
    bars: dict[str, float] = field(default_factory=dict)
    """Seconds by contender, for the chart."""
    key: str = ""
    """What `tables.PAGE` knows it by, if `work` has a measured figure in it."""


def against(
    work: str, ours: Series, peer_name: str, peer: Series, factor: float, limit: float | None = None
) -> Finding:
    """The goal is that many times the peer's speed, or a share of the limit where that is less."""
    ratio = peer.seconds / ours.seconds
    bars = {"bbpipe": ours.seconds, peer_name: peer.seconds}
    if limit is None:
        return Finding(work, str(ours), f"{peer_name} {peer}", f"{ratio:.2f}x", f"{factor:g}x", ratio >= factor, bars)
    other = against_limit(work, ours, limit)
    return Finding(
        work,
        str(ours),
        f"{peer_name} {peer}; {other.reference}",
        f"{ratio:.2f}x; {other.result}",
        f"{factor:g}x, or {other.goal} of the limit",
        ratio >= factor or other.met,
        {**bars, "limit": limit},
    )


def against_limit(work: str, ours: Series, limit: float) -> Finding:
    share = limit / ours.seconds
    result, goal = f"{share:.0%} of the limit", f"{LIMIT_SHARE:.0%}"
    return Finding(work, str(ours), f"limit {limit:.2f} s", result, goal, share >= LIMIT_SHARE)
