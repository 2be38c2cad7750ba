"""The bbpipe-basebackup command, which runs pg_basebackup's command line as a job, and prints its messages."""

import os
import signal
import sys
from typing import NoReturn

from msgspec.structs import replace

from bbpipe import __version__
from bbpipe.basebackup.arguments import HELP, Arguments, Refusal, parse_arguments
from bbpipe.basebackup.job import build_job
from bbpipe.basebackup.messages import FLAGS, Messages
from bbpipe.cli import prepare_process
from bbpipe.commands.asking import ask_for_password
from bbpipe.config import Job
from bbpipe.display.base import write_stderr
from bbpipe.pipeline.errors import EXIT_SIGNAL_BASE, BbpipeError, flags_in_use
from bbpipe.repository.series import with_time
from bbpipe.runner.retry import follow

COMPATIBLE_VERSION = "19.0"


def main() -> NoReturn:
    prepare_process()
    flags_in_use.update(FLAGS)
    name, words = os.path.basename(sys.argv[0]), sys.argv[1:]
    if words[:1] in (["--help"], ["-?"]):
        print(HELP.format(name=name))
        sys.exit(0)
    if words[:1] in (["--version"], ["-V"]):
        maker = "PostgreSQL" if name == "pg_basebackup" else f"bbpipe {__version__}"
        print(f"{name} ({maker}) {COMPATIBLE_VERSION}")
        sys.exit(0)
    try:
        arguments = parse_arguments(words)
        code = _run(build_job(arguments, name), arguments, name)
    except Refusal as refusal:
        Messages(name, Arguments()).refuse(refusal)
        code = 1
    except BbpipeError as error:
        Messages(name, Arguments()).show_problems("error", error.problems)
        code = 1
    except KeyboardInterrupt:
        code = EXIT_SIGNAL_BASE + signal.SIGINT
    # Like pg_basebackup, die of the signal that stopped the run, and exit with 1 after any other failure.
    if code > EXIT_SIGNAL_BASE:
        signal.signal(code - EXIT_SIGNAL_BASE, signal.SIG_DFL)
        signal.raise_signal(code - EXIT_SIGNAL_BASE)
    sys.exit(min(code, 1))


def _run(job: Job, arguments: Arguments, name: str) -> int:
    """Run the job and return its exit code. If the server wants a password and we may ask, ask and run it again."""
    asks = arguments.prompt == "always"
    while True:
        if asks:
            job = replace(job, source=replace(job.source, password=_ask_password()))
        messages = Messages(name, arguments, holds_login_errors=arguments.prompt == "if needed" and not asks)
        report = follow(job, messages.observe, forward_signals=True)
        if not (asks := messages.needs_password):
            # pg_basebackup leaves nothing behind after a failure, so remove the copy that was kept for a resume.
            if not (report.ok or job.target.keep_failed) and messages.has_kept:
                from bbpipe.commands.discard import give_up
                from bbpipe.workdir.workdir import leftover_copy

                give_up(leftover_copy(with_time(job.target.path, 0)), job.source)
            messages.show_report(report)
            return report.exit_code


def _ask_password() -> str:
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        write_stderr("Password: ")
        password = os.fsdecode(sys.stdin.buffer.readline()).rstrip("\r\n")
        write_stderr("\n")
        return password
    return ask_for_password()
