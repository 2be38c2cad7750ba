"""Runs a command's job or request under a display, and reports an error that comes from outside any run."""

import argparse
from contextlib import closing
from typing import TypeVar

from msgspec.structs import replace

from bbpipe.commands.asking import Unanswered, may_ask_for_password, question_to_ask
from bbpipe.commands.choices import with_commands
from bbpipe.commands.output import print_json
from bbpipe.config import Job
from bbpipe.config.load import Values, convert_job, merged
from bbpipe.display import open_display
from bbpipe.display.base import Display
from bbpipe.operations.settings import job_of, values_of
from bbpipe.pipeline.errors import BbpipeError, Cause, NoPasswordError, UsageError
from bbpipe.pipeline.messages import Failure
from bbpipe.repository.location import Location
from bbpipe.runner.client import Observer
from bbpipe.runner.dispatch import carry_out
from bbpipe.runner.events import Event
from bbpipe.runner.report import Report

Asked = TypeVar("Asked")


class Terminal:
    """The audience of a command. Its display shows progress only while a job runs."""

    def __init__(self, options: argparse.Namespace, also: Observer = lambda event: None) -> None:
        self._options = options
        self._also = also
        self._display = display_between_runs(options)
        self.observe = self._display.observe
        self.show_problem = self._display.show_problem

    def watch(self, job: Job, *, dry_run: bool = False) -> Report:
        """This raises NoPasswordError or Unanswered if the job lacks something that the user may be asked for."""
        options = self._options
        display = open_display(options.progress, verbose=options.verbose, quiet=options.quiet)

        def observe(event: Event) -> None:
            if isinstance(event, Failure):
                if event.cause is Cause.NO_PASSWORD and may_ask_for_password(options):
                    NoPasswordError.raise_for(event.problems)
                if question := question_to_ask(event.problems, options):
                    raise Unanswered(question)
                event = replace(event, problems=with_commands(event.problems, options))
            display.observe(event)
            self._also(event)

        with closing(display):
            return carry_out(job, observe, dry_run=dry_run, forward_signals=True)

    def conclude(self, report: Report) -> Report:
        errors, findings = with_commands(report.errors, self._options), with_commands(report.findings, self._options)
        report = replace(report, errors=errors, findings=findings)
        self._display.show_report(report)
        return report


def run_job(job: Job, options: argparse.Namespace, also: Observer = lambda event: None) -> Report:
    if options.json and Location(job.target.path).is_stdio:
        raise UsageError("the archive and the report cannot both go to stdout", "use --progress json instead")
    terminal = Terminal(options, also)
    report = terminal.conclude(terminal.watch(job, dry_run=options.dry_run))
    if options.json:
        print_json(report)
    return report


def request_of(kind: type[Asked], options: argparse.Namespace, place: str | list[str] | None) -> Asked:
    """A flag that was not given leaves its field to the request's default."""
    flags = vars(options) | {"place": place}
    return kind(**{name: flags[name] for name in vars(kind)["__dataclass_fields__"] if flags.get(name) is not None})


def job_to_measure(options: argparse.Namespace) -> Job:
    """The config's job, or a clone of the DSN. Without a directory, that clone keeps nothing."""
    if options.dsn is None:
        if not options.config:
            raise UsageError("there is no job to measure", "give a DSN, or a job's file with --config")
        return job_of(options)
    given: Values = {"source": {"dsn": options.dsn}}
    if options.directory is not None:
        given["target"] = {"type": "directory", "path": options.directory}
    return convert_job(merged({"target": {"type": "blackhole"}}, values_of(options, given)))


def display_between_runs(options: argparse.Namespace) -> Display:
    """A display without progress, in the form that the options ask for."""
    style = getattr(options, "progress", "none")
    verbose, quiet = getattr(options, "verbose", False), getattr(options, "quiet", False)
    return open_display("json" if style == "json" else "none", verbose=verbose, quiet=quiet)


def fail(error: BbpipeError, options: argparse.Namespace) -> int:
    """Report an error from outside any run, in the forms that a run would use."""
    problems = with_commands(error.problems, options)
    display_between_runs(options).observe(Failure(error.exit_code, problems))
    if options.json:
        print_json(Report(ok=False, exit_code=error.exit_code, errors=problems))
    return error.exit_code
