"""The options that several commands share."""

import argparse
from collections.abc import Callable
from typing import get_args

from bbpipe.display import Style
from bbpipe.repository.location import remote_examples

AddParser = Callable[..., argparse.ArgumentParser]

DSN_HELP = 'a libpq connection string or URI; "" leaves it all to the PG* variables'
PLACE_HELP = f"a folder, {remote_examples()}; by default, where the backup job in --config writes"


class NarrowHelp(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=28, width=79)


def add_command(add_parser: AddParser, name: str, operands: str, summary: str) -> argparse.ArgumentParser:
    return add_parser(
        name,
        help=summary,
        description=summary[0].upper() + summary[1:] + ".",
        usage=f"%(prog)s [options] {operands}".rstrip(),
        formatter_class=NarrowHelp,
    )


def may_be_absent(operand: argparse.Action) -> None:
    """With nargs="?" instead, argparse would not let an option stand between this operand and the one before."""
    operand.required = False


def add_config_options(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add_setting_options(parser, required=required)
    parser.add_argument("--json", action="store_true", help="print the result on stdout, as JSON")


def add_setting_options(parser: argparse.ArgumentParser, *, required: bool) -> None:
    what = "the job, in TOML" if required else "further settings, in TOML; the nightly job's file will do"
    parser.add_argument("-c", "--config", metavar="FILE", required=required, help=what)
    parser.add_argument(
        "--set", metavar="SECTION.KEY=VALUE", action="append", default=[], help="change one setting; repeatable"
    )


def add_key_options(
    parser: argparse.ArgumentParser, *, writes: bool = False, reads: bool = False, only_looks: bool = False
) -> None:
    group = parser.add_argument_group("encryption")
    if writes:
        group.add_argument(
            "--encrypt-to",
            dest="recipients",
            metavar="RECIPIENT",
            action="append",
            help="an age public key; repeatable",
        )
    if reads:
        group.add_argument("--identity", metavar="FILE", action="append", help="a file of age private keys; repeatable")
    allowed = ["write plain text even beside what is encrypted"] if writes else []
    if reads and not only_looks:
        allowed.append("read plain backups and WAL even with an identity")
    if allowed:
        group.add_argument("--allow-plain", action="store_const", const=True, help="; ".join(allowed))


def add_accept_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--accept", metavar="CODE", action="append", help="go on despite this finding; repeatable")


def add_as_of_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--as-of", metavar="TIME", help="read a versioned S3 bucket as it was at this time")


def add_cluster_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cluster", type=int, metavar="ID", help="of several clusters, the one with this identifier")


def add_quiet_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="show only warnings and errors")


def add_password_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-w", "--no-password", action="store_true", help="never ask for a password")


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="check, show the plan, and change nothing")
    add_accept_option(parser)
    add_progress_options(parser)


def add_progress_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-rate", metavar="RATE", help="read no faster than this, as in 200MB/s")
    parser.add_argument("--progress", choices=get_args(Style), default="auto", help="how to show it, on stderr")
    parser.add_argument("-v", "--verbose", action="store_true", help="also show the plan and the stages' pids")
    add_quiet_option(parser)


def add_target_options(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("recovery from the place's WAL archive")
    points = group.add_mutually_exclusive_group()
    points.add_argument("--target-time", metavar="TIME", help="keep all that was committed by then; give its zone")
    points.add_argument("--target-lsn", metavar="LSN", help="stop after the first record at or after this LSN")
    points.add_argument("--target-name", metavar="NAME", help="stop at the last restore point of this name")
    points.add_argument("--target-xid", metavar="XID", type=int, help="stop after this transaction has ended")
    points.add_argument("--target-latest", action="store_true", help="go to the archive's end, from a named backup too")
    group.add_argument("--target-exclusive", action="store_true", help="stop just before that time, LSN or transaction")
    group.add_argument("--target-timeline", metavar="N", help="by default, the one that was in use at the target")
    return group
