"""Pins: small files in a place that keep a backup from `expire` and `remove`, until a person takes them away.

A pin is a JSON file named BACKUP.TOKEN.pin. Its name alone pins, so one that cannot be read still does. Where the store
does not let it go yet, an empty BACKUP.TOKEN.unpinned ends it. No file is ever replaced.
"""

import os
import re
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256

import msgspec

from bbpipe.pipeline.errors import RunError, Worded
from bbpipe.pipeline.files import lies_below
from bbpipe.repository.hold import key_of
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.names import PINS_NAME
from bbpipe.repository.stores.base import AbsentError, ClosedError, LockedError, Store

VERSION = 1
MAX_PIN_BYTES = 64 << 10
_PIN, _END = ".pin", ".unpinned"
_BACKUP = re.compile(r"[0-9a-f]{1,64}")
_NAME = re.compile(rf"({_BACKUP.pattern}\.[0-9a-f]{{16}})(?:\.pin|\.unpinned)")


class Pin(Worded, frozen=True, kw_only=True):
    version: int = VERSION
    backup: str
    """Where the backup lay, for whoever reads the file."""
    host: str
    pinned_seconds: float
    note: str | None = None


class Pins:
    """One look at the pins of a place. They hold for the backups below it, and for every copy of those there."""

    def __init__(self, place: Store) -> None:
        self.place = place
        self._folder = place.child(PINS_NAME)
        self._names: list[str] = []
        with suppress(AbsentError):
            self._names = sorted(filter(_NAME.fullmatch, self._folder.items()))
        self._ended = [name.removesuffix(_END) for name in self._names if name.endswith(_END)]

    def on(self, backup: KnownBackup) -> list[str]:
        """The names of the backup's pins, without their suffix."""
        if not (self._names and lies_below(backup.location, self.place.location)):
            return []
        start = f"{_stem(backup)}."
        pins = (name.removesuffix(_PIN) for name in self._names if name.startswith(start) and name.endswith(_PIN))
        return [each for each in pins if each not in self._ended]

    def notes_on(self, backup: KnownBackup) -> list[str]:
        notes = []
        for name in self.on(backup):
            with suppress(AbsentError, ClosedError, ValueError, msgspec.DecodeError):
                pin = msgspec.json.decode(self._folder.get(name + _PIN, MAX_PIN_BYTES), type=Pin)
                if pin.version == VERSION and pin.note:
                    notes.append(pin.note)
        return notes

    def add(self, backup: KnownBackup, note: str | None) -> str:
        """Store a new pin, and return its name."""
        name = f"{_stem(backup)}.{os.urandom(8).hex()}"
        pin = Pin(backup=backup.location, host=socket.gethostname(), pinned_seconds=time.time(), note=note)
        self._folder.make()
        self._folder.put_if_absent(name + _PIN, msgspec.json.encode(pin) + b"\n")
        return name

    def end(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                self._folder.remove([name + _PIN])
            except LockedError:
                self._folder.put_if_absent(name + _END, b"")

    def remove_ended(self) -> None:
        """What the store does not let go yet does no harm, and is left for a later run."""
        for name in self._ended:
            with suppress(RunError):
                self._folder.remove([name + _PIN, name + _END])


def pinned_reason(pins: Iterable[Pins], backup: KnownBackup) -> str | None:
    """Say that the backup is pinned, and what for, or return None."""
    if not (pinning := [each for each in pins if each.on(backup)]):
        return None
    notes = "; ".join(note for each in pinning for note in each.notes_on(backup))
    return f"it is pinned: {notes}" if notes else "it is pinned"


def _stem(backup: KnownBackup) -> str:
    """An identity comes out of a manifest, and so may be anything."""
    key = key_of(backup)
    return key if _BACKUP.fullmatch(key) else sha256(key.encode()).hexdigest()
