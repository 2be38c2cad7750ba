"""The Python API's entry point, which runs a job from another program."""

from collections.abc import Callable

from bbpipe.config import Job
from bbpipe.pipeline.messages import Notice
from bbpipe.runner.dispatch import carry_out
from bbpipe.runner.events import Event
from bbpipe.runner.report import Progress, Report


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

    def observe(event: Event) -> None:
        if on_progress and isinstance(event, Progress):
            on_progress(event)
        elif on_notice and isinstance(event, Notice):
            on_notice(event)

    return carry_out(job, observe, dry_run=dry_run)
