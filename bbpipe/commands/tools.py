"""The arguments of the commands that do more than run one job. A command's module is imported only when it runs."""

import argparse
import importlib
import re

from bbpipe.commands.options import (
    DSN_HELP,
    PLACE_HELP,
    AddParser,
    add_accept_option,
    add_as_of_option,
    add_cluster_option,
    add_command,
    add_config_options,
    add_key_options,
    add_password_option,
    add_progress_options,
    add_quiet_option,
    add_run_options,
    add_target_options,
    may_be_absent,
)
from bbpipe.pipeline.quantities import DAY_SECONDS
from bbpipe.repository.location import remote_examples

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": DAY_SECONDS, "w": 7 * DAY_SECONDS}


def add_commands(add_parser: AddParser) -> None:
    def add(name: str, operands: str, summary: str, module: str | None = None) -> argparse.ArgumentParser:
        parser = add_command(add_parser, name, operands, summary)
        add_config_options(parser, required=False)
        module = module or f"bbpipe.commands.{name}"
        parser.set_defaults(command=lambda options: importlib.import_module(module).main(options))
        return parser

    service = "bbpipe.archiving.service.main"
    _archive(add("archive", "DSN PLACE", "stream a server's WAL into a place, until stopped", service))
    _status(add("status", "[PLACE]", "say whether a place's backups and WAL are in order"))
    _drill(add("drill", "[PLACE] SCRATCH", "restore, start and check a copy in a sandbox, and time that"))
    _list(add("list", "[PLACE]", "show the backups in a place, and what its WAL archive can recover"))
    _expire(add("expire", "[PLACE]", "remove old backups, and the archived WAL that only they could use"))
    for verb, summary, add_options in (
        ("pin", "keep one backup, whatever the rules of expire say", _pin),
        ("unpin", "leave a pinned backup to the rules of expire again", add_quiet_option),
        ("remove", "remove one backup, unless something needs it", _remove),
    ):
        parser = add(verb, "LOCATION [NAME]", summary, "bbpipe.commands.one_backup")
        parser.set_defaults(verb=verb)
        _add_one_backup(parser)
        add_options(parser)
    _discard(add("discard", "LOCATION", "remove an unfinished copy, and only that"))
    _doctor(add("doctor", "", "check this host, a server if one is given, and an identity against a place"))
    _diagnose(add("diagnose", "[DSN [DIR]]", "measure the server, the network and the disk apart"))
    _profile(add("profile", "--out DIR [DSN [DIR]]", "run a job with py-spy on every stage"))


def _archive(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dsn", metavar="DSN", help="a libpq connection string or URI, which may name several hosts")
    parser.add_argument("location", metavar="PLACE", help=f"a folder or {remote_examples()}")
    parser.add_argument("--slot", metavar="NAME", help="the replication slot; it is created if the server lacks it")
    add_accept_option(parser)
    add_password_option(parser)
    add_key_options(parser, writes=True)


def _status(parser: argparse.ArgumentParser) -> None:
    _add_place(parser)
    parser.epilog = "It exits with 0 only if all is well, and with 1 otherwise."
    for flag, text in (
        ("--max-age", "how old the last good backup may be (26h)"),
        ("--max-lag", "how long ago WAL must have been archived, unless the server is idle (as --max-age)"),
        ("--max-drill-age", "how old the last drill may be; by default, none is needed"),
    ):
        parser.add_argument(flag, type=_seconds, metavar="AGE", help=text)
    server = parser.add_argument_group("the server's archiver")
    server.add_argument("--dsn", metavar="DSN", help="the server to ask; the default is the config's source")
    server.add_argument("--no-server", action="store_true", help="ask no server")
    server.add_argument("--max-wait", type=_seconds, metavar="AGE", help="how long WAL may wait to be archived (2m)")
    server.add_argument("--slot", metavar="NAME", help="the archive service's replication slot (bbpipe_archive)")
    add_cluster_option(parser)
    add_accept_option(parser)
    parser.add_argument("--prometheus", metavar="FILE", help="also write metrics, for the textfile collector")
    add_quiet_option(parser)


def _drill(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("location", metavar="PLACE", help=f"a place or one backup: {PLACE_HELP}")
    may_be_absent(parser.add_argument("scratch", metavar="SCRATCH", help="a local folder with room for the cluster"))
    parser.add_argument("--query", metavar="SQL", help="must give a row whose first value is neither false nor null")
    parser.add_argument("--dbname", metavar="NAME", help="the database for the query (postgres)")
    parser.add_argument("--no-wal-archive", action="store_true", help="recover only to the backup's end")
    parser.add_argument("--no-record", action="store_true", help="write nothing into the place")
    parser.add_argument("--keep", action="store_true", help="leave the copy and the server's log in SCRATCH")
    add_cluster_option(parser)
    add_accept_option(parser)
    add_as_of_option(parser)
    server = parser.add_argument_group("the private server")
    server.add_argument("--bindir", metavar="DIR", help="PostgreSQL's programs, if they are in no usual place")
    server.add_argument("--owner", metavar="USER", help="when run as root, whom the server runs as")
    server.add_argument("--setting", metavar="NAME=VALUE", action="append", help="one of PostgreSQL's; repeatable")
    server.add_argument("--read-only", metavar="PATH", action="append", help="let it read this too; repeatable")
    add_target_options(parser)
    add_progress_options(parser)
    add_key_options(parser, reads=True)


def _list(parser: argparse.ArgumentParser) -> None:
    _add_place(parser)
    parser.add_argument("--wal", action="store_true", help="show only the WAL archive; --json then gives that")
    parser.add_argument("-v", "--verbose", action="store_true", help="also show each backup's label, start and LSNs")
    add_as_of_option(parser)
    _add_rules(parser, "These say why each backup is kept. The default is --config's, or the last expire's.")
    add_key_options(parser, reads=True, only_looks=True)


def _expire(parser: argparse.ArgumentParser) -> None:
    _add_place(parser)
    _add_rules(
        parser, "All that any rule asks for is kept. Each flag replaces its own key in the config's [retention]."
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    add_accept_option(parser)
    add_quiet_option(parser)


def _add_rules(parser: argparse.ArgumentParser, description: str) -> None:
    group = parser.add_argument_group("retention", description)
    group.add_argument("--keep", type=int, metavar="N", help="how many full backups")
    group.add_argument("--keep-days", type=float, metavar="D", help="all that recovers the last so many days")
    for period in ("week", "month", "year"):
        text = f"the last backup of each of the last N {period}s that have one, in UTC"
        group.add_argument(f"--keep-{period}ly", type=int, metavar="N", help=text)


def _add_one_backup(parser: argparse.ArgumentParser) -> None:
    text = "a backup's location, or its name if --config gives the place; or the place, if a name follows"
    parser.add_argument("backup", metavar="LOCATION", help=text)
    may_be_absent(parser.add_argument("name", metavar="NAME", help="the backup's name, as list shows it"))


def _pin(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--note", metavar="TEXT", help="what it is kept for; this is never encrypted")
    add_quiet_option(parser)


def _remove(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only check that it may be removed")
    add_accept_option(parser)
    add_quiet_option(parser)


def _discard(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="LOCATION", help="the target of a run that failed or was killed")
    parser.add_argument("--dsn", metavar="DSN", help="the source, to drop the replication slot that the run made")
    add_password_option(parser)


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--path", metavar="DIR", help="where copies will go; the default is the config's target")
    parser.add_argument("--dsn", metavar="DSN", help="the server; the default is the config's source")
    parser.add_argument("--place", metavar="PLACE", help="the backups and WAL; by default, where the server archives")
    parser.add_argument("--all", action="store_true", help="also make the checks that do not matter for this job")
    parser.add_argument("--write-config", metavar="FILE", help="write a config for backups on this host; a new file")
    add_password_option(parser)
    add_key_options(parser, reads=True, only_looks=True)


def _diagnose(parser: argparse.ArgumentParser) -> None:
    _add_clone_operands(parser)
    parser.add_argument("--seconds", type=float, default=10, metavar="N", help="the most for each step (10)")


def _profile(parser: argparse.ArgumentParser) -> None:
    _add_clone_operands(parser)
    parser.add_argument("--out", metavar="DIR", required=True, help="an empty or absent directory for the results")
    add_run_options(parser)
    add_key_options(parser, writes=True, reads=True)


def _add_place(parser: argparse.ArgumentParser) -> None:
    may_be_absent(parser.add_argument("location", metavar="PLACE", help=PLACE_HELP))


def _add_clone_operands(parser: argparse.ArgumentParser) -> None:
    may_be_absent(parser.add_argument("dsn", metavar="DSN", help=f"{DSN_HELP}; by default, the job is in --config"))
    may_be_absent(parser.add_argument("directory", metavar="DIR", help="where to clone it; by default, nowhere"))
    add_password_option(parser)


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([a-z]+)", text.strip().lower(), re.ASCII)
    if not (match and match[2] in _UNIT_SECONDS and float(match[1])):
        raise argparse.ArgumentTypeError("give a time with its unit, as in 90m, 26h or 8d")
    return float(match[1]) * _UNIT_SECONDS[match[2]]
