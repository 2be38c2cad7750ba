"""The arguments of the commands that do more than run one job. A command's module is imported only when it runs."""

import argparse
import importlib

from bbpipe.commands.running import AddParser, add_config_options, add_key_options, add_run_options
from bbpipe.repository.location import remote_examples


def add_commands(add_parser: AddParser) -> None:
    def add(name: str, summary: str, *, needs_config: bool = False) -> argparse.ArgumentParser:
        parser = add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        add_config_options(parser, required=needs_config)
        parser.set_defaults(command=lambda options: importlib.import_module(f"bbpipe.commands.{name}").main(options))
        return parser

    archive = add("archive", "stream a server's WAL into a place, until stopped")
    archive.add_argument("dsn", metavar="DSN", help="a libpq connection string or URI, which may name several hosts")
    archive.add_argument("location", metavar="PLACE", help=f"a folder or {remote_examples()}")
    archive.add_argument("--slot", metavar="NAME", help="the replication slot; it is created if the server lacks it")
    add_key_options(archive, writes=True)

    listing = add("list", "show the backups in a place, and what its WAL archive can recover")
    listing.add_argument("location", metavar="LOCATION", help=f"a folder or {remote_examples()}")
    listing.add_argument("--wal", action="store_true", help="show only the WAL archive; --json then gives that")
    add_key_options(listing, reads=True)

    expire = add("expire", "remove old backups, and the archived WAL that only they could use")
    expire.add_argument("location", metavar="LOCATION", help=f"a folder or {remote_examples()}")
    expire.add_argument("--keep", type=int, metavar="N", help="how many full backups")
    expire.add_argument("--keep-days", type=float, metavar="D", help="all that recovers the last so many days")
    expire.add_argument("--dry-run", action="store_true", help="only say what would be removed")

    discard = add("discard", "remove an unfinished copy, and only that")
    discard.add_argument("directory", metavar="LOCATION", help="the target of a run that failed or was killed")
    discard.add_argument("--dsn", metavar="DSN", help="the source, to drop the replication slot that the run made")

    doctor = add("doctor", "check this host, a server if one is given, and an identity against a place")
    doctor.add_argument("--path", metavar="DIR", help="where copies will go; the default is the config's target")
    doctor.add_argument("--dsn", metavar="DSN", help="the server; the default is the config's source")
    doctor.add_argument("--place", metavar="PLACE", help="the backups and WAL; by default, where the server archives")
    doctor.add_argument("--write-config", metavar="FILE", help="write a config for backups on this host; a new file")
    add_key_options(doctor, reads=True)

    diagnose = add("diagnose", "measure the server, the network and the disk apart", needs_config=True)
    diagnose.add_argument("--seconds", type=float, default=10, metavar="N", help="the most for each step (10)")

    profile = add("profile", "run a job with py-spy on every stage", needs_config=True)
    profile.add_argument("--out", metavar="DIR", required=True, help="an empty or absent directory for the results")
    add_run_options(profile)
    add_key_options(profile, writes=True, reads=True)
