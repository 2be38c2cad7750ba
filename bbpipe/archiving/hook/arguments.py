"""The command line of bbpipe-wal."""

import argparse
from functools import partial
from typing import Any, NoReturn

from bbpipe import __version__
from bbpipe.commands.options import NarrowHelp, add_accept_option, add_key_options, add_setting_options
from bbpipe.pipeline.errors import UsageError
from bbpipe.repository.location import remote_examples

EXIT_ABSENT = 1
EXIT_STOP_RECOVERY = 200
"""Over 125, so that recovery stops, and no code that a shell gives for a missing program or a signal."""


class Answered(Exception):
    """The arguments ask only for this text."""


class _CallParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see `{self.prog} --help`")

    def _print_message(self, message: str, file: Any = None) -> NoReturn:
        raise Answered(message)


def make_parser() -> argparse.ArgumentParser:
    parser = _CallParser(
        prog="bbpipe-wal",
        formatter_class=NarrowHelp,
        description="Archive WAL into a place, and fetch it from there.",
        epilog=f"fetch exits with {EXIT_ABSENT} if the file is absent, and with {EXIT_STOP_RECOVERY} on any trouble.",
    )
    parser.add_argument("--version", action="version", version=f"bbpipe-wal {__version__}")
    actions = parser.add_subparsers(metavar="COMMAND", dest="action", required=True)
    add = partial(actions.add_parser, allow_abbrev=False, formatter_class=NarrowHelp)
    push = add("push", help="archive_command = 'bbpipe-wal push PLACE %%p'")
    fetch = add("fetch", help="restore_command = 'bbpipe-wal fetch PLACE %%f %%p'")
    for each in (push, fetch):
        each.add_argument("place", metavar="PLACE", help=f"a folder or {remote_examples()}")
        add_setting_options(each, required=False)
        add_accept_option(each)
    add_key_options(push, writes=True)
    add_key_options(fetch, reads=True)
    push.add_argument("path", metavar="PATH", help="the file to archive: %%p; or a stopped server's whole pg_wal")
    fetch.add_argument("name", metavar="NAME", help="the file to fetch: %%f")
    fetch.add_argument("path", metavar="PATH", help="where to put it: %%p")
    fetch.add_argument("--strict", action="store_true", help="let trouble stop a standby too")
    return parser
