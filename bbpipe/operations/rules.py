"""Joins the rules of retention that flags give with those in a config's [retention]."""

from typing import Any

from msgspec.structs import asdict

from bbpipe.config import Job, Retention
from bbpipe.operations.requests import ExpireRequest, ListRequest, RulesRequest
from bbpipe.pipeline.errors import UsageError
from bbpipe.repository.periods import Period
from bbpipe.repository.retention import RetentionRules
from bbpipe.repository.stores.base import Store

MAX_DAYS = 100_000


def rules_of(request: RulesRequest[Any], job: Job) -> RetentionRules:
    """A flag replaces only the key of its own name, so that it cannot drop another rule by the way."""
    if request.keep is not None and request.keep < 1:
        raise UsageError("--keep must be at least 1", "the last full backup is never removed")
    if request.keep_days is not None and not 0 < request.keep_days <= MAX_DAYS:
        raise UsageError(
            f"--keep-days must be more than 0, and at most {MAX_DAYS}", "give the days to be able to go back"
        )
    for period in Period:
        if (getattr(request, f"keep_{period}") or 0) < 0:
            raise UsageError(f"--keep-{period} cannot be negative", "give a number of periods, or 0 for no such rule")
    in_config = asdict(job.retention)
    flags = {key: value for key in in_config if (value := getattr(request, key)) is not None}
    return RetentionRules(**in_config | flags)


def series_meant(request: ListRequest | ExpireRequest, job: Job, place: Store) -> str | None:
    """The rules in a job's file are for that job's series, unless the user names a place. None stands for all."""
    return place.location.rstrip("/") if job.retention != Retention() and not request.place else None
