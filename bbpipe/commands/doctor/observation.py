"""What a check of `bbpipe doctor` is told of the job, and what it gives back."""

from dataclasses import dataclass
from typing import Literal

from bbpipe.pipeline.errors import Worded


class Observation(Worded, frozen=True):
    """The result of one check. A "warning" costs speed or a feature, and a "problem" would fail a run or lose data."""

    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    fix: str | None = None


@dataclass(frozen=True, kw_only=True)
class Concerns:
    """What matters for the job that is being checked. `doctor` says nothing of the rest."""

    everything: bool
    network: bool
    """Whether the data comes from another host."""
    mptcp: bool
    local_source: bool
    sql_source: bool
    summaries: bool
    may_ask: bool
    """Whether a missing password is to raise NoPasswordError, so that the user is asked for it."""
