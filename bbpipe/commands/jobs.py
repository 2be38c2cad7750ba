"""The commands that only build a job and run it."""

import argparse
from collections.abc import Callable

from bbpipe.commands.options import (
    DSN_HELP,
    AddParser,
    add_as_of_option,
    add_cluster_option,
    add_command,
    add_config_options,
    add_key_options,
    add_password_option,
    add_run_options,
    add_target_options,
    may_be_absent,
)
from bbpipe.commands.output import print_json
from bbpipe.commands.running import Terminal, request_of, run_job
from bbpipe.config.load import Values
from bbpipe.operations.settings import job_of, place_in_config, place_of
from bbpipe.pipeline.errors import UsageError
from bbpipe.repository.location import remote_examples

_BACKUPS_HELP = (
    f"a place that holds backups, one backup, or a chain oldest first: a folder, {remote_examples()}, or - for stdin; "
    "by default, where the backup job in --config writes"
)
_CHAIN_HELP = (
    f"a place, an incremental backup, or a chain oldest first: a folder, {remote_examples()}; "
    "by default, where the backup job in --config writes"
)


def add_commands(add_parser: AddParser) -> None:
    def add(
        name: str, operands: str, summary: str, build: Callable[[argparse.Namespace], Values] = lambda options: {}
    ) -> argparse.ArgumentParser:
        parser = add_command(add_parser, name, operands, summary)
        add_config_options(parser, required=name == "run")
        add_run_options(parser)
        parser.set_defaults(command=lambda options: run_job(job_of(options, build(options)), options).exit_code)
        parser.set_defaults(only_runs_job=True)
        return parser

    run = add("run", "--config FILE", "run the job in a config file")
    add_key_options(run, writes=True, reads=True)

    clone = add("clone", "DSN DIR", "copy a running server into a data directory", _clone)
    clone.add_argument("dsn", metavar="DSN", help=DSN_HELP)
    clone.add_argument("directory", metavar="DIR", help="empty or absent")
    clone.add_argument("--slot", metavar="NAME", help="create this replication slot, and stream through it")
    _add_connections_option(clone)
    _add_directory_options(clone)

    refresh = add("refresh", "DSN DIR", "bring a stopped standby up to date in place", _refresh)
    refresh.add_argument("dsn", metavar="DSN", help=DSN_HELP)
    refresh.add_argument("directory", metavar="DIR", help="the standby's data directory")
    refresh.add_argument(
        "--delta", action="store_true", help="take any stopped directory of the cluster, even one that has diverged"
    )
    refresh.add_argument("--force", action="store_true", help="with --delta, take one that is ahead of the source too")
    refresh.add_argument("--standby", action="store_true", help="make it follow the source")
    refresh.add_argument("--slot", metavar="NAME", help="make it follow the source through this replication slot")
    _add_ways_to_read(refresh)
    _add_tablespace_option(refresh)

    for parser in (clone, refresh):
        add_key_options(parser, reads=True)

    backup = add("backup", "DSN LOCATION", "back up a running server as tar archives", _backup)
    backup.add_argument("dsn", metavar="DSN", help=DSN_HELP)
    backup.add_argument("location", metavar="LOCATION", help=f"a folder, {remote_examples()}, or - for stdout")
    backup.add_argument("--compress", metavar="METHOD[:LEVEL]", help="pages, lz4, zstd or gzip")
    backup.add_argument("--incremental-from", metavar="LOCATION", help='a backup, its manifest, or "latest"')
    _add_ways_to_read(backup)
    add_key_options(backup, writes=True)

    for parser in (run, backup):
        kinds = parser.add_mutually_exclusive_group()
        kinds.add_argument("--full", action="store_true", help="take a full backup, whatever the config says")
        kinds.add_argument(
            "--compare", action="store_true", help="find the changed pages by reading all, and audit the chain"
        )
    for parser in (run, clone, refresh, backup):
        add_password_option(parser)
    for parser in (clone, backup):
        parser.add_argument(
            "--allow-damaged-pages", action="store_true", help="finish it even so, marked as damaged; still exit 3"
        )

    copy = add(
        "copy", "FROM TO", "copy what a second place lacks of a place's backups and WAL, or copy one backup", _copy
    )
    copy.add_argument("source", metavar="FROM", help=f"a place or a backup: a folder, {remote_examples()}")
    copy.add_argument("location", metavar="TO", help="the second place, or where the one backup goes")
    copy.add_argument("--compress", metavar="METHOD[:LEVEL]", help="pages, lz4, zstd, gzip or none")
    add_as_of_option(copy)
    add_key_options(copy, writes=True, reads=True)

    merge = add("merge", "[LOCATION...]", "make a full backup out of the latest chain, without the server", _merge)
    may_be_absent(merge.add_argument("locations", metavar="LOCATION", nargs="+", help=_CHAIN_HELP))
    merge.add_argument("--to", metavar="LOCATION", help="where it goes; by default, beside the chain's last backup")
    merge.add_argument("--compress", metavar="METHOD[:LEVEL]", help="by default, as the chain is")
    merge.add_argument("--now", action="store_true", help="merge even if the config's [merge] says that it is not due")
    merge.add_argument("--at", metavar="TIME", help="take the latest chain from before this time")
    add_cluster_option(merge)
    add_key_options(merge, writes=True, reads=True)

    restore = add("restore", "[LOCATION...] DIR", "restore every archived commit of a place, or one backup", _restore)
    _add_backup_options(restore)
    may_be_absent(restore.add_argument("directory", metavar="DIR", help="empty or absent, unless --delta is given"))
    restore.add_argument(
        "--delta", action="store_true", help="into a stopped directory of the same cluster, write only what differs"
    )
    restore.add_argument("--salvage", action="store_true", help="restore all that can be read; damage is still exit 3")
    _add_directory_options(restore)
    restore.add_argument("--primary-conninfo", metavar="DSN", help="make it a standby that follows this server")
    add_target_options(restore).add_argument(
        "--target-action", choices=["promote", "pause", "shutdown"], help="promote by default; for a standby, pause"
    )

    verify = add(
        "verify", "[LOCATION...]", "check a backup or a chain against its manifests, and a place's WAL archive"
    )
    _add_backup_options(verify)
    verify.add_argument("--all", action="store_true", help="check every chain in the place, and not just the latest")
    verify.set_defaults(command=_verify)


def _verify(options: argparse.Namespace) -> int:
    from bbpipe.operations.requests import VerifyRequest

    report = request_of(VerifyRequest, options, options.locations).perform(Terminal(options))
    if options.json:
        print_json(report)
    return report.exit_code


def _add_ways_to_read(parser: argparse.ArgumentParser) -> None:
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--local", action="store_true", help="on the server's host, read its files directly")
    _add_connections_option(ways)


def _add_connections_option(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--connections", metavar="N", type=int, help="read the files over N ordinary connections")


def _add_directory_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--replace", action="store_true", help="the copy takes over from its source, and archives")
    parser.add_argument("--standby", action="store_true", help="make the copy start as a standby")
    parser.add_argument("--no-archive", action="store_true", help="the copy is a separate server, as for tests")
    parser.add_argument("--owner", metavar="USER", help="when run as root, who gets the files")
    parser.add_argument("--wal-dir", metavar="DIR", help="put pg_wal there")
    _add_tablespace_option(parser)


def _add_tablespace_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-T",
        "--tablespace",
        metavar="OLD=NEW",
        action="append",
        default=[],
        help="move a tablespace; repeatable",
    )
    parser.add_argument("--tablespace-dir", metavar="DIR", help="put all other tablespaces into this folder")


def _add_backup_options(parser: argparse.ArgumentParser) -> None:
    may_be_absent(parser.add_argument("locations", metavar="LOCATION", nargs="+", help=_BACKUPS_HELP))
    parser.add_argument(
        "--at", metavar="TIME", help="take the latest backup from before this time, and stop at its end"
    )
    parser.add_argument("--no-wal-archive", action="store_true", help="stop at the backup's end, without archived WAL")
    add_cluster_option(parser)
    add_as_of_option(parser)
    add_key_options(parser, reads=True)


def _given(**values: object) -> Values:
    return {key: value for key, value in values.items() if value}


def _tablespaces(options: argparse.Namespace) -> Values:
    if not all("=" in mapping for mapping in options.tablespace):
        raise UsageError("--tablespace needs two paths", "write it as --tablespace /mnt/old=/nvme/new")
    mappings = dict(mapping.split("=", 1) for mapping in options.tablespace)
    return _given(tablespaces=mappings, tablespace_dir=options.tablespace_dir)


def _directory(options: argparse.Namespace) -> Values:
    settings = _given(
        standby=options.standby, replace=options.replace, no_archive=options.no_archive, owner=options.owner
    )
    return {"type": "directory", "path": options.directory, **settings, **_tablespaces(options)}


def _server(options: argparse.Namespace) -> Values:
    """The source that reads from the server itself: without the flag, its type is left to the config file."""
    if getattr(options, "local", False):
        return {"type": "local", "dsn": options.dsn}
    if options.connections is not None:
        return {"type": "sql", "dsn": options.dsn, "connections": options.connections}
    return {"dsn": options.dsn}


def _clone(options: argparse.Namespace) -> Values:
    return {
        "source": {**_server(options), **_given(allow_damaged_pages=options.allow_damaged_pages)},
        "target": _directory(options),
        "wal": _given(slot=options.slot, create_slot=bool(options.slot), dir=options.wal_dir),
    }


def _refresh(options: argparse.Namespace) -> Values:
    settings = _given(
        delta=options.delta,
        force=options.force,
        standby=options.standby or bool(options.slot),
        **_tablespaces(options),
    )
    return {
        "source": _server(options) if options.delta else {"type": "replication", **_server(options)},
        "target": {"type": "directory", "path": options.directory, "refresh": True, **settings},
        "wal": _given(slot=options.slot, create_slot=bool(options.slot)),
    }


def _backup(options: argparse.Namespace) -> Values:
    return {
        "source": {
            **_server(options),
            **_given(incremental_from=options.incremental_from, allow_damaged_pages=options.allow_damaged_pages),
        },
        "target": {"type": "tar", "path": options.location, **_given(compression=options.compress)},
    }


def _copy(options: argparse.Namespace) -> Values:
    return {
        "source": {"type": "backup", "path": [options.source]},
        "target": {"type": "tar", "path": options.location, **_given(compression=options.compress)},
    }


def _merge(options: argparse.Namespace) -> Values:
    if options.to == "":
        raise UsageError("--to is empty", "name a folder or prefix, or leave it out")
    # A config that is no backup job's may name the source itself.
    is_named = options.locations or (options.config and not place_in_config(options))
    return {
        "source": {
            "type": "backup",
            "merge": True,
            **_given(path=options.locations if is_named else [place_of(options, None)]),
        },
        "target": {"type": "tar", **_given(path=options.to, compression=options.compress)},
        "merge": _given(now=options.now),
    }


def _restore(options: argparse.Namespace) -> Values:
    if options.directory is None:
        # A lone operand is the directory.
        if not (options.locations and place_in_config(options)):
            hint = "name the backups and then the directory, or give the backup job's file with --config"
            raise UsageError("restore needs a LOCATION and a DIR", hint)
        [options.directory], options.locations = options.locations, [place_of(options, None)]
    target = {**_directory(options), **_given(delta=options.delta)}
    if options.primary_conninfo:
        target |= {"standby": True, "recovery": {"primary_conninfo": options.primary_conninfo}}
    return {
        "source": {"type": "backup", "path": options.locations, **_given(salvage=options.salvage)},
        "target": target,
        "wal": _given(dir=options.wal_dir),
    }
