"""Rewords messages for someone who gave flags and no config file. The rest of bbpipe speaks of settings."""

import argparse
import re

from msgspec.structs import replace

from bbpipe.commands.choices import command_with
from bbpipe.pipeline.errors import Problem
from bbpipe.pipeline.messages import Failure, Notice
from bbpipe.runner.events import Event
from bbpipe.runner.report import Report

_FLAGS = {
    "source.dsn": ("dsn", "the DSN"),
    "source.connections": ("connections", "--connections"),
    "source.max_rate": ("max_rate", "--max-rate"),
    "source.incremental_from": ("incremental_from", "--incremental-from"),
    "source.allow_damaged_pages": ("allow_damaged_pages", "--allow-damaged-pages"),
    "source.at": ("at", "--at"),
    "target.path": ("location", "the location"),
    "target.compression": ("compress", "--compress"),
    "target.owner": ("owner", "--owner"),
    "target.replace": ("replace", "--replace"),
    "target.standby": ("standby", "--standby"),
    "target.no_archive": ("no_archive", "--no-archive"),
    "target.tablespaces": ("tablespace", "--tablespace"),
    "target.force": ("force", "--force"),
    "target.time": ("target_time", "--target-time"),
    "target.lsn": ("target_lsn", "--target-lsn"),
    "target.name": ("target_name", "--target-name"),
    "target.xid": ("target_xid", "--target-xid"),
    "target.latest": ("target_latest", "--target-latest"),
    "target.recovery.primary_conninfo": ("primary_conninfo", "--primary-conninfo"),
    "target.tablespace_dir": ("tablespace_dir", "--tablespace-dir"),
    "s3.as_of": ("as_of", "--as-of"),
    "wal.slot": ("slot", "--slot"),
    "wal.dir": ("wal_dir", "--wal-dir"),
}
"""For each setting, the name under which argparse keeps its flag, and the words for that flag."""
_PHRASES = {
    "wal.slot": {
        "set wal.slot and wal.create_slot": "give --slot NAME",
        "without wal.create_slot": "with --set wal.create_slot=false",
        "again in wal.slot": "again with --slot",
    },
    "source.dsn": {", PGPASSWORD or source.password": " or PGPASSWORD"},
}
_SETTING = re.compile(
    r'(?P<verb>\bset )?(?<![\w/.-])(?P<name>[a-z][a-z\d]*(?:\.[a-z_]+)+)(?![\w/-])(?: = "(?P<value>[^"]*)")?'
)


class InFlags:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._flags = {name: words for name, (key, words) in _FLAGS.items() if _comes_by_flag(options, name, key)}

    def event(self, event: Event) -> Event:
        if isinstance(event, Failure):
            return replace(event, problems=self.problems(event.problems))
        if isinstance(event, Notice) and event.level not in ("server", "debug"):
            return Notice(event.level, self.text(event.text), event.hint and self.text(event.hint))
        return event

    def report(self, report: Report) -> Report:
        return replace(
            report,
            errors=self.problems(report.errors),
            findings=self.problems(report.findings),
            warnings=self.problems(report.warnings),
            plan=[self.text(choice) for choice in report.plan],
            bottleneck_hint=report.bottleneck_hint and self.text(report.bottleneck_hint),
        )

    def problems(self, problems: list[Problem]) -> list[Problem]:
        return [
            replace(
                each,
                message=self.text(each.message),
                hint=each.hint and self.text(each.hint),
                choices=[replace(one, command=command_with(self._options, one.settings)) for one in each.choices],
            )
            for each in problems
        ]

    def text(self, text: str) -> str:
        for name in self._flags.keys() & _PHRASES.keys():
            for phrase, instead in _PHRASES[name].items():
                text = text.replace(phrase, instead)
        return _SETTING.sub(self._reworded, text)

    def _reworded(self, match: re.Match[str]) -> str:
        if not (flag := self._flags.get(match["name"])):
            return match[0]
        return " ".join(filter(None, ["give" if match["verb"] else "", flag, match["value"]]))


def _comes_by_flag(options: argparse.Namespace, setting: str, key: str) -> bool:
    """Whether the user has given that flag, or would: the command has it, and there is no config file."""
    if key not in options or any(each.strip().startswith(setting) for each in options.set):
        return False
    return getattr(options, key) not in (None, False, []) or not options.config
