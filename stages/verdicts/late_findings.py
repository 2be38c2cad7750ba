"""Weighs a finding that only shows once a job that writes a copy is running."""

from collections.abc import Collection

from bbpipe.pipeline.context import Context
from bbpipe.repository.findings import Asker, Finding, weigh


def weigh_late(finding: Finding, accepted: Collection[str], context: Context) -> None:
    """Fail the run, or give a warning if the user has accepted the finding."""
    weighed = weigh([finding], Asker.COPY, accepted)
    weighed.raise_refusals()
    for notice in weighed.notices:
        context.warn(notice.message, notice.hint)
