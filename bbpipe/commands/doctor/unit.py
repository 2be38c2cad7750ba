"""Reads a systemd unit's files, which needs neither root nor a running systemd."""

import os
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bbpipe.pipeline.host.attributes import read_text

_FOLDERS = [f"{root}/systemd/system" for root in ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")]
"""A file hides those of the same name in later folders."""


@dataclass(frozen=True)
class TimedService:
    user: str
    arguments: list[str]
    """The words of its last ExecStart."""
    is_enabled: bool
    """Whether the timer of the same name is."""


def find_timed_service(name: str) -> TimedService | None:
    folders = _unit_folders()
    if not (paths := [path for folder in folders if os.path.exists(path := folder / f"{name}.service")]):
        return None
    drop_ins = {path.name: path for folder in reversed(folders) for path in folder.glob(f"{name}.service.d/*.conf")}
    settings: dict[str, str] = {}
    for path in [paths[0], *(drop_ins[each] for each in sorted(drop_ins))]:
        for line in read_text(path).replace("\\\n", " ").splitlines():
            key, _, value = line.partition("=")
            settings[key.strip()] = value.strip()
    arguments = []
    with suppress(ValueError):
        arguments = shlex.split(settings.get("ExecStart", ""))
    is_enabled = any(os.path.lexists(folder / f"timers.target.wants/{name}.timer") for folder in folders)
    return TimedService(settings.get("User") or "root", arguments, is_enabled)


def _unit_folders() -> list[Path]:
    """As for systemd, SYSTEMD_UNIT_PATH replaces the usual ones, unless it ends in a colon."""
    *named, last = os.environ.get("SYSTEMD_UNIT_PATH", "").split(":")
    return [Path(each) for each in [*named, *([last] if last else _FOLDERS)] if each]
