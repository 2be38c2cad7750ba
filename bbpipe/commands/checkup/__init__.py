"""The checks that `bbpipe doctor` makes."""

from typing import Literal

from bbpipe.pipeline.errors import Worded


class Finding(Worded, frozen=True):
    """A "warning" costs speed or a feature. A "problem" would fail a run."""

    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    fix: str | None = None
