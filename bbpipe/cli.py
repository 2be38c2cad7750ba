"""The bbpipe command."""

import argparse
import gc
import os
import signal
import sys
from typing import NoReturn

from bbpipe import __version__
from bbpipe.commands import jobs, tools
from bbpipe.commands.asking import Unanswered, ask_for_password, ask_for_role, may_ask_for_password
from bbpipe.commands.flags import speak_in_flags
from bbpipe.commands.options import NarrowHelp
from bbpipe.commands.running import fail
from bbpipe.pipeline.errors import EXIT_SIGNAL_BASE, BbpipeError, NoPasswordError, UsageError, os_failure


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Stray words may be the rest of an unquoted connection string. Do not echo them if they may hold a password.
        if message.startswith(("unrecognized arguments", "argument COMMAND")) and (
            "password" in message or "@" in message
        ):
            message = "unrecognized arguments; a connection string needs quotes around it"
        raise UsageError(message, f"see `{self.prog} --help`")


def make_parser(command: str = "") -> argparse.ArgumentParser:
    """If that command runs a job, the tools are left out, since building their parsers takes time."""
    parser = _Parser(
        prog="bbpipe",
        formatter_class=NarrowHelp,
        description="Copy and restore PostgreSQL clusters as fast as the wire and the disks allow.",
        epilog="Exit codes: 0 done, 1 failed, 2 bad usage or config, 3 damaged data, "
        "4 missing or wrong identity, 128+N ended by signal N.",
    )
    parser.add_argument("--version", action="version", version=f"bbpipe {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    jobs.add_commands(commands.add_parser)
    if command not in commands.choices:
        tools.add_commands(commands.add_parser)
    return parser


def main() -> NoReturn:
    prepare_process()
    parser = make_parser(*sys.argv[1:2])
    options = argparse.Namespace(json="--json" in sys.argv[1:])
    try:
        options = parser.parse_args()
        speak_in_flags(options)
        code = _run_command(options)
        if "only_runs_job" in options:
            # Nothing is left to flush or to clean up, and taking the interpreter down in order takes a while.
            os._exit(code)
        sys.exit(code)
    except BbpipeError as error:
        sys.exit(fail(error, options))
    except OSError as error:
        options.json = False
        sys.exit(fail(os_failure("use", error.filename or "the output", error), options))
    except KeyboardInterrupt:
        # An ordinary exit would wait for the threads that are sitting out a store's outage.
        os._exit(EXIT_SIGNAL_BASE + signal.SIGINT)


def _run_command(options: argparse.Namespace) -> int:
    """Run the command again whenever the user has supplied something that it lacked."""
    while True:
        try:
            code: int = options.command(options)
            return code
        except NoPasswordError:
            if not may_ask_for_password(options):
                raise
            options.password = ask_for_password()
        except Unanswered as stop:
            if not (settings := ask_for_role(stop.question)):
                UsageError.raise_for([stop.question])
            options.set = [*options.set, *settings]


def prepare_process() -> None:
    """Set up a command's process, and repair inherited state that would break a run."""
    # What has been imported lives until the exit. The garbage collector need not search it, now or then.
    gc.freeze()
    # While SIGCHLD is ignored, the kernel reaps children itself, and their exit status cannot be waited for.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # If stdin, stdout or stderr is closed, the next file to be opened takes its number, and may get output that was not
    # meant for it. Fill any such gap with /dev/null.
    while (fd := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
