"""The functions of the Python API. In this module, `list` is one of them, and not the builtin."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from bbpipe.config import Job
from bbpipe.config.load import convert_job
from bbpipe.operations.apart import perform_apart
from bbpipe.operations.naming import with_names_resolved
from bbpipe.operations.requests import (
    DrillRequest,
    ExpireRequest,
    ListRequest,
    OperationRequest,
    PinRequest,
    RemoveRequest,
    Result,
    StatusRequest,
    UnpinRequest,
    VerifyRequest,
    checked,
)
from bbpipe.operations.results import DrillReport
from bbpipe.pipeline.errors import EXIT_USAGE, BbpipeError, UsageError
from bbpipe.pipeline.messages import Notice
from bbpipe.runner.client import Observer
from bbpipe.runner.dispatch import carry_out
from bbpipe.runner.events import Event
from bbpipe.runner.report import Progress, Report

Arguments = ParamSpec("Arguments")


def run(
    job: Job,
    *,
    on_progress: Callable[[Progress], object] | None = None,
    on_notice: Callable[[Notice], object] | None = None,
    dry_run: bool = False,
) -> Report:
    """Run the job in processes of its own, and return a report, whether it succeeds or not.

    Any thread may call this, and the callbacks run in that thread. An exception in a callback, or a KeyboardInterrupt,
    cancels the job, and is raised again when the clean-up is over.
    """
    try:
        job, dry_run = convert_job(checked("job", job, dict)), checked("dry_run", dry_run, bool)
        observe = _observer(on_progress, on_notice)
        job = with_names_resolved(job)
    except BbpipeError as error:
        return Report(ok=False, exit_code=error.exit_code, dry_run=dry_run is True, errors=error.problems)
    return carry_out(job, observe, dry_run=dry_run)


def _observer(
    on_progress: Callable[[Progress], object] | None, on_notice: Callable[[Notice], object] | None
) -> Observer:
    if not all(each is None or callable(each) for each in (on_progress, on_notice)):
        raise UsageError("on_progress or on_notice cannot be called", "give a function that takes one argument")

    def observe(event: Event) -> None:
        if on_progress and isinstance(event, Progress):
            on_progress(event)
        elif on_notice and isinstance(event, Notice):
            on_notice(event)

    return observe


def _function(name: str, request_of: Callable[Arguments, OperationRequest[Result]]) -> Callable[Arguments, Result]:
    """Make a function that takes a request's fields as its arguments, and performs it."""

    @wraps(request_of, assigned=["__doc__"], updated=[])
    def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        request = request_of(*args, **kwargs)
        result = perform_apart(request, _observer(getattr(request, "on_progress", None), request.on_notice))
        # Some bad input shows only once a job is planned.
        if isinstance(result, Report | DrillReport) and result.exit_code == EXIT_USAGE:
            UsageError.raise_for(result.errors)
        return result

    function.__name__ = function.__qualname__ = name
    return function


status = _function("status", StatusRequest)
list = _function("list", ListRequest)
verify = _function("verify", VerifyRequest)
expire = _function("expire", ExpireRequest)
pin = _function("pin", PinRequest)
unpin = _function("unpin", UnpinRequest)
remove = _function("remove", RemoveRequest)
drill = _function("drill", DrillRequest)
