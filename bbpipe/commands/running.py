"""The options and the output that the commands share, and the running of a job under a display."""

import argparse
from collections.abc import Callable
from typing import Any, get_args

import msgspec

from bbpipe.config import Encryption, Job
from bbpipe.config.load import Values, convert_job, merged, read_config, server_source_type, with_settings
from bbpipe.display import Style, open_display
from bbpipe.display.base import printable
from bbpipe.pipeline.errors import BbpipeError, UsageError
from bbpipe.pipeline.messages import Failure
from bbpipe.repository.location import Location
from bbpipe.runner.client import Observer
from bbpipe.runner.dispatch import carry_out
from bbpipe.runner.events import Event
from bbpipe.runner.report import Report

AddParser = Callable[..., argparse.ArgumentParser]


def add_config_options(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add_setting_options(parser, required=required)
    parser.add_argument("--json", action="store_true", help="print the result on stdout, as JSON")


def add_setting_options(parser: argparse.ArgumentParser, *, required: bool) -> None:
    what = "the job, in TOML" if required else "further settings, in TOML"
    parser.add_argument("-c", "--config", metavar="FILE", required=required, help=what)
    parser.add_argument(
        "--set",
        metavar="SECTION.KEY=VALUE",
        action="append",
        default=[],
        help="change one setting; repeatable",
    )


def add_key_options(parser: argparse.ArgumentParser, *, writes: bool = False, reads: bool = False) -> None:
    group = parser.add_argument_group("encryption")
    if writes:
        group.add_argument(
            "--encrypt-to",
            dest="recipients",
            metavar="RECIPIENT",
            action="append",
            help="an age public key; repeatable",
        )
        group.add_argument(
            "--allow-plain", action="store_const", const=True, help="write plain text even beside what is encrypted"
        )
    if reads:
        group.add_argument("--identity", metavar="FILE", action="append", help="a file of age private keys; repeatable")


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="check, show the plan, and change nothing")
    parser.add_argument("--progress", choices=get_args(Style), default="auto", help="how to show it, on stderr")
    parser.add_argument("-v", "--verbose", action="store_true", help="also show the plan and the stages' pids")


def values_of(options: argparse.Namespace, given: Values | None = None) -> Values:
    """Merge the config file, the command's own arguments (`given`) and --set. Each overrides those before it."""
    values = read_config(options.config) if options.config else {}
    if given and "source" in given:
        given = merged({"source": {"type": server_source_type(values)}}, given)
    keys = {name: value for name in Encryption.__struct_fields__ if (value := getattr(options, name, None))}
    return with_settings(merged(values, {**(given or {}), **({"encryption": keys} if keys else {})}), options.set)


def job_of(options: argparse.Namespace, given: Values | None = None) -> Job:
    return convert_job(values_of(options, given))


def store_settings_of(options: argparse.Namespace) -> Job:
    """Return a stand-in job, for a command that runs none and needs only the config's store settings, such as [s3]."""
    values = values_of(options)
    return convert_job({**values, "source": {"type": "backup"}, "target": {"type": "blackhole"}})


def run_job(job: Job, options: argparse.Namespace, also: Observer = lambda event: None) -> Report:
    if options.json and Location(job.target.path).is_stdio:
        raise UsageError("the archive and the report cannot both go to stdout", "use --progress json instead")
    display = open_display(options.progress, verbose=options.verbose)

    def observe(event: Event) -> None:
        display.observe(event)
        also(event)

    try:
        report = carry_out(job, observe, dry_run=options.dry_run, forward_signals=True)
    finally:
        display.close()
    display.show_report(report)
    if options.json:
        print_json(report)
    return report


def fail(error: BbpipeError, options: argparse.Namespace) -> int:
    """Report an error from outside any run, in the forms that a run would use."""
    display = open_display("json" if getattr(options, "progress", "") == "json" else "none", verbose=False)
    display.observe(Failure.of(error))
    if options.json:
        print_json(Report(ok=False, exit_code=error.exit_code, errors=error.problems))
    return error.exit_code


def print_json(value: Any) -> None:
    print_text(msgspec.json.format(msgspec.json.encode(value)).decode())


def print_text(text: str) -> None:
    with open(1, "wb", closefd=False) as stdout:
        stdout.write(text.encode(errors="backslashreplace") + b"\n")


def print_table(rows: list[list[str]]) -> None:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_text("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))
