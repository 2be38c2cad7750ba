"""Holds: small files in a place that say what a run needs, so that `expire` leaves it alone.

A hold is a JSON file named TOKEN.NUMBER.LEASE.hold. Its run renews it by adding the next number and removing the last,
so no file is ever replaced. It lapses LEASE seconds after the newest was stored, by the store's own clock, or sooner
where this host can see that its holder is gone.
"""

import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.recovery import SIGNAL_FILES
from bbpipe.pipeline.errors import RunError, Worded
from bbpipe.repository.claim import Claim
from bbpipe.repository.names import HOLD_SUFFIX, HOLDS_NAME
from bbpipe.repository.stores.base import AbsentError, ClosedError, Item, LockedError, Store, in_parallel

if TYPE_CHECKING:
    from bbpipe.repository.known_backup import KnownBackup

VERSION = 1
MAX_HOLD_BYTES = 4 << 20
ALL_WAL = WalPoint(1, 0)
_NAME = re.compile(
    r"(?P<token>[0-9a-f]{16})\.(?P<number>\d{1,9})\.(?P<lease>\d{1,9})" + re.escape(HOLD_SUFFIX), re.ASCII
)
_MAX_LOOKS = 5


class RecoveringDirectory(msgspec.Struct, frozen=True):
    """A data directory that is to read the archive, with what lets a later run on its host find it again."""

    path: bytes
    inode: int
    parent: tuple[int, int]
    """The device and the inode of the folder that holds it."""
    mount_namespace: int

    @classmethod
    def at(cls, directory: str) -> "RecoveringDirectory":
        path = os.path.realpath(os.fsencode(directory))
        return cls(path, os.stat(path).st_ino, _identity(os.path.dirname(path)), _mount_namespace())

    def is_waiting(self) -> bool | None:
        """Whether it has yet to end its recovery, also under a new name in the same folder. None if that is hidden."""
        folder = os.path.dirname(self.path)
        try:
            if _identity(folder) != self.parent and self.mount_namespace != _mount_namespace():
                return None
            with os.scandir(folder) as entries:
                renamed = [entry.path for entry in entries if entry.inode() == self.inode]
            return any(map(_has_signal_file, [self.path, *renamed]))
        except FileNotFoundError:
            # A container, or a service with a private /tmp, may just not see it.
            return False if self.mount_namespace == _mount_namespace() else None
        except OSError:
            return None


class Hold(Worded, frozen=True, kw_only=True):
    version: int = VERSION
    holder: str
    """Words for a message, such as "a restore on db2"."""
    process: Claim | None = None
    directory: RecoveringDirectory | None = None
    """If this is set, the hold outlives its process, and serves this directory's recovery."""
    system_id: int | None = None
    """None stands for every cluster."""
    backups: frozenset[str] | None = frozenset()
    """Each held backup as `key_of` gives it. None stands for all."""
    wal_start: WalPoint | None = None
    """The WAL is held from here on, on every timeline that descends from this point."""
    series: str | None = None
    """The series into which the holder takes a backup, as a path within the place."""

    def keeps(self, backup: "KnownBackup") -> bool:
        return self.backups is None or key_of(backup) in self.backups

    def is_seen_to_be_over(self, place: Store) -> bool:
        if not self.process:
            return False
        if not self.directory:
            return self.process.is_alive(place) is False
        # After a reboot, the directory's volume may not be mounted yet.
        here = Claim.of_this_process()
        return (self.process.host, self.process.boot) == (here.host, here.boot) and self.directory.is_waiting() is False


@dataclass(frozen=True)
class StoredHold:
    hold: Hold
    token: str
    names: list[str]
    """All its files. The newest comes last."""
    renewed_seconds: float
    lease_seconds: int

    def is_seen_to_run(self, place: Store) -> bool:
        hold = self.hold
        return bool(hold.process and not hold.directory and hold.process.is_alive(place))

    def has_lapsed(self, place: Store, store_seconds: float) -> bool:
        """`store_seconds` is the present time by the store's clock."""
        is_overdue = store_seconds > self.renewed_seconds + self.lease_seconds
        return self.hold.is_seen_to_be_over(place) or (is_overdue and not self.is_seen_to_run(place))


def key_of(backup: "KnownBackup") -> str:
    """Name a backup in a way that holds on every host, wherever the place is mounted there."""
    return backup.id or os.fsencode(os.path.basename(backup.location)).hex()


def hold_name(token: str, number: int, lease_seconds: int) -> str:
    return f"{token}.{number}.{lease_seconds}{HOLD_SUFFIX}"


def holds_folder(place: Store) -> Store:
    """A crash that loses a run's hold has ended that run too, so nothing here waits for the disk."""
    return place.child(HOLDS_NAME).without_syncs()


def live_holds(place: Store, *, dry_run: bool = False) -> list[Hold]:
    """A dry run writes nothing, so it judges leases by this host's clock."""
    return [each.hold for each in sort_out(place, stored_holds(place), dry_run=dry_run)[0]]


def remove_lapsed(place: Store) -> None:
    remove_holds(place, sort_out(place, stored_holds(place), dry_run=False)[1])


def remove_holds(place: Store, holds: list[StoredHold]) -> None:
    """One that the store does not let go yet is left for a later run."""
    folder = holds_folder(place)
    for each in holds:
        with suppress(RunError), folder.hurried():
            folder.remove(each.names)
            folder.remove_if_empty()


def give_up(place: Store, names: list[str]) -> None:
    """End a live hold, given its files. If the store does not let them go yet, an empty hold takes the next number."""
    folder = holds_folder(place)
    try:
        folder.remove(names)
    except LockedError:
        token, number, _ = names[-1].split(".", 2)
        folder.put_if_absent(hold_name(token, int(number) + 1, 0), msgspec.json.encode(Hold(holder="an ended run")))
    else:
        folder.remove_if_empty()


def stored_holds(place: Store) -> list[StoredHold]:
    """A listing can miss both files of a hold that is just being renewed, so this lists until two listings agree."""
    folder, found = holds_folder(place), dict[str, StoredHold]()
    items = hold_files(folder)
    for _ in range(_MAX_LOOKS):
        found |= {each.token: each for each in read_holds(folder, items)}
        earlier, items = items, hold_files(folder)
        if earlier.keys() == items.keys():
            break
    return list(found.values())


def hold_files(folder: Store) -> dict[str, Item]:
    with suppress(AbsentError):
        return {name: item for name, item in folder.items().items() if _NAME.fullmatch(name)}
    return {}


def read_holds(folder: Store, items: dict[str, Item]) -> list[StoredHold]:
    files: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in sorted(filter(None, map(_NAME.fullmatch, items)), key=lambda match: int(match["number"])):
        files[match["token"]].append(match)

    def read(matches: list[re.Match[str]]) -> StoredHold | None:
        newest = matches[-1]
        with suppress(AbsentError):
            hold, names = _read(folder, newest[0]), [match[0] for match in matches]
            seconds = items[newest[0]].modified_seconds
            return StoredHold(hold, newest["token"], names, seconds, int(newest["lease"]))
        return None

    return list(filter(None, in_parallel(folder, read, list(files.values()))))


def sort_out(place: Store, holds: list[StoredHold], *, dry_run: bool) -> tuple[list[StoredHold], list[StoredHold]]:
    """Return the live holds and the lapsed ones."""
    needs_clock = not all(each.hold.is_seen_to_be_over(place) or each.is_seen_to_run(place) for each in holds)
    store_seconds = _time_at_store(place) if needs_clock and not dry_run else time.time()
    lapsed = [each for each in holds if each.has_lapsed(place, store_seconds)]
    return [each for each in holds if each not in lapsed], lapsed


def _read(folder: Store, name: str) -> Hold:
    """A hold that this user or this release cannot read is taken to hold everything, until its lease is over."""
    with suppress(ClosedError, ValueError, msgspec.DecodeError):
        hold = msgspec.json.decode(folder.get(name, MAX_HOLD_BYTES), type=Hold)
        if hold.version == VERSION:
            return hold
    return Hold(holder=f"the run that wrote {folder.location}/{name}", backups=None, wal_start=ALL_WAL)


def _time_at_store(place: Store) -> float:
    """Read the store's clock by storing an empty hold. If that fails, the result lets no lease run out."""
    folder, name, seconds = holds_folder(place), hold_name(os.urandom(8).hex(), 0, 0), 0.0
    with suppress(RunError, KeyError):
        folder.put_if_absent(name, msgspec.json.encode(Hold(holder="a look at the store's clock")))
        seconds = folder.items(name)[name].modified_seconds
        folder.remove([name])
    return seconds


def _has_signal_file(directory: bytes) -> bool:
    for name in SIGNAL_FILES:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.stat(os.path.join(directory, name))
            return True
    return False


def _identity(path: bytes) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _mount_namespace() -> int:
    return os.stat("/proc/self/ns/mnt").st_ino
