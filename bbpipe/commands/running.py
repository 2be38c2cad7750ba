"""Runs a command's job under a display, and reports an error that comes from outside any run."""

import argparse

from msgspec.structs import replace

from bbpipe.commands.choices import event_with_commands, with_commands
from bbpipe.commands.output import print_json
from bbpipe.commands.password import may_ask_for_password
from bbpipe.commands.role import Unanswered, question_to_ask
from bbpipe.config import Job
from bbpipe.display import open_display
from bbpipe.display.base import Display
from bbpipe.pipeline.errors import BbpipeError, Cause, NoPasswordError, UsageError
from bbpipe.pipeline.messages import Failure
from bbpipe.repository.location import Location
from bbpipe.runner.client import Observer
from bbpipe.runner.dispatch import carry_out
from bbpipe.runner.events import Event
from bbpipe.runner.report import Report


def run_job(job: Job, options: argparse.Namespace, also: Observer = lambda event: None) -> Report:
    """This raises NoPasswordError or Unanswered if the job lacks something that the user may be asked for."""
    if options.json and Location(job.target.path).is_stdio:
        raise UsageError("the archive and the report cannot both go to stdout", "use --progress json instead")
    display = open_display(options.progress, verbose=options.verbose, quiet=options.quiet)

    def observe(event: Event) -> None:
        if isinstance(event, Failure) and event.cause is Cause.NO_PASSWORD and may_ask_for_password(options):
            NoPasswordError.raise_for(event.problems)
        if isinstance(event, Failure) and (question := question_to_ask(event.problems, options)):
            raise Unanswered(question)
        display.observe(event_with_commands(event, options))
        also(event)

    try:
        report = carry_out(job, observe, dry_run=options.dry_run, forward_signals=True)
    finally:
        display.close()
    errors, findings = with_commands(report.errors, options), with_commands(report.findings, options)
    report = replace(report, errors=errors, findings=findings)
    display.show_report(report)
    if options.json:
        print_json(report)
    return report


def display_between_runs(options: argparse.Namespace) -> Display:
    """A display without progress, in the form that the options ask for."""
    style = getattr(options, "progress", "none")
    return open_display("json" if style == "json" else "none", verbose=False, quiet=getattr(options, "quiet", False))


def fail(error: BbpipeError, options: argparse.Namespace) -> int:
    """Report an error from outside any run, in the forms that a run would use."""
    problems = with_commands(error.problems, options)
    display_between_runs(options).observe(Failure(error.exit_code, problems))
    if options.json:
        print_json(Report(ok=False, exit_code=error.exit_code, errors=problems))
    return error.exit_code
