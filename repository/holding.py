"""The holder's side of a hold: writes it, and gives it up."""

import os
import socket
import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pipeline.errors import BbpipeError, RunError
from bbpipe.pipeline.quantities import DAY_SECONDS
from bbpipe.repository.claim import Claim
from bbpipe.repository.hold import Hold, RecoveringDirectory, give_up, hold_name, holds_folder, stored_holds
from bbpipe.repository.names import HOLDS_NAME
from bbpipe.repository.stores.base import AbsentError, Store

RUN_LEASE_SECONDS = 600
RECOVERY_LEASE_SECONDS = int(7 * DAY_SECONDS)
"""How long a restored directory may wait for its start, or a recovery may pause."""
RECOVERY_RENEWAL_SECONDS = 600
_MAX_TRIES = 5


def new_hold(activity: str, **fields: Any) -> Hold:
    """A hold of this process. `activity` is words such as "a restore", and `fields` are those of `Hold`."""
    return Hold(holder=f"{activity} on {socket.gethostname()}", process=Claim.of_this_process(), **fields)


class Holding:
    def __init__(self, place: Store, hold: Hold, lease_seconds: int = RUN_LEASE_SECONDS) -> None:
        self.place = place
        self.hold = hold
        self.lease_seconds = lease_seconds
        self.token = os.urandom(8).hex()
        self.is_written = False
        self._number = 0
        self._names: list[str] = []

    def write(self) -> None:
        """Take the hold, or renew it with what it says now. Raises RunError, and soon, if the store refuses."""
        if self.place.is_past:
            return  # No `expire` can change it.
        folder = self.place.child(HOLDS_NAME) if self.hold.directory else holds_folder(self.place)
        self._number += 1
        # A request that seems to fail may still have stored the file.
        self._names = [*self._names[-_MAX_TRIES:], hold_name(self.token, self._number, self.lease_seconds)]
        with folder.hurried():
            self._put(folder, self._names[-1])
            self.is_written = True
            with suppress(RunError):
                folder.remove(self._names[:-1])
                del self._names[:-1]

    def release(self) -> None:
        names, self._names = self._names, []
        # `give_up` may take the next number.
        self._number += 1
        with suppress(BbpipeError), self.place.hurried():
            give_up(self.place, names)

    def _put(self, folder: Store, name: str) -> None:
        # The last holder to leave removes the folder, perhaps just now.
        for _ in range(_MAX_TRIES):
            with suppress(AbsentError):
                if self.place.exists():
                    folder.make()
                folder.put_if_absent(name, msgspec.json.encode(self.hold))
                return
        raise RunError(f"cannot make {folder.location}")


class RecoveryHold:
    """Holds WAL for a data directory's recovery, from a point that moves on. It needs no thread."""

    def __init__(self, place: Store, system_id: int | None, directory: str) -> None:
        self._place = place
        self._system_id = system_id
        self._directory = directory
        self._holding: Holding | None = None
        self._due_seconds = 0.0

    def take(self, start: WalPoint) -> None:
        """Hold the WAL from `start`, in the place of any earlier hold for the directory. Raises RunError or OSError."""
        self._due_seconds = time.monotonic() + RECOVERY_RENEWAL_SECONDS
        if holding := self._holding:
            holding.hold = replace(holding.hold, wal_start=start)
            holding.write()
        elif (directory := RecoveringDirectory.at(self._directory)).is_waiting():
            activity = f"the recovery of {self._directory}"
            hold = new_hold(activity, directory=directory, system_id=self._system_id, wal_start=start)
            self._holding = Holding(self._place, hold, RECOVERY_LEASE_SECONDS)
            self._holding.write()
            end_recovery(self._place, self._directory, but=self._holding.token)

    def advance(self, point: WalPoint) -> None:
        """Say that recovery has come to `point`. This never raises, and seldom writes."""
        if time.monotonic() >= self._due_seconds:
            with suppress(BbpipeError, OSError):
                self.take(point)

    def close(self) -> None:
        """The hold stays if the recovery is not over, since its server may only have been stopped."""
        if self._holding and self._holding.hold.is_seen_to_be_over(self._place):
            self._holding.release()


def end_recovery(place: Store, directory: str, but: str | None = None) -> None:
    """Remove the holds for a directory on this host, except the one with that token."""
    path, host = os.path.realpath(os.fsencode(directory)), Claim.of_this_process().host

    def is_for_it(hold: Hold) -> bool:
        return bool(hold.process and hold.directory and hold.process.host == host and hold.directory.path == path)

    with suppress(BbpipeError), place.hurried():
        for each in stored_holds(place):
            if each.token != but and is_for_it(each.hold):
                give_up(place, each.names)
