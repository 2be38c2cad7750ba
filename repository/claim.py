"""The claim: a file by which a run holds a folder or prefix until its tar backup is finished.

Only a run that is killed leaves its claim behind.
"""

import os
import socket
from contextlib import suppress

import msgspec

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import busy
from bbpipe.pipeline.host.attributes import read_text
from bbpipe.repository.names import (
    CLAIM_NAME,
    KEPT_NAME,
    STORED_MANIFEST_NAME,
    UNFINISHED_MANIFEST_NAME,
    UNFINISHED_SUFFIX,
    is_backup_content,
)
from bbpipe.repository.stores.base import AbsentError, LockedError, Store

MAX_CLAIM_BYTES = 16384


class Claim(msgspec.Struct, frozen=True):
    """Identifies a run's supervisor process, so that a later run on the same host can tell whether it is alive."""

    token: str
    host: str
    boot: str
    pid_namespace: int
    pid: int
    started_ticks: str
    series: str | None = None
    """The target's path before {time} is filled in, or None if the path has no {time}."""
    parent_start: WalPoint | None = None
    """The start of the backup that this one builds on."""
    slot: str | None = None
    """The replication slot that the run makes, on the cluster `system_id`."""
    system_id: int | None = None

    @classmethod
    def of_this_process(cls) -> "Claim":
        host = f"{socket.gethostname()} {read_text('/etc/machine-id')}"
        boot, pid = read_text("/proc/sys/kernel/random/boot_id"), os.getpid()
        return cls(os.urandom(16).hex(), host, boot, os.stat("/proc/self/ns/pid").st_ino, pid, started_ticks(pid))

    def is_alive(self, store: Store) -> bool | None:
        """Whether the claim's run is still alive. None if that cannot be known, as from another host or container."""
        here = Claim.of_this_process()
        if self.boot != here.boot and self.boot and here.boot and store.has_one_host():
            return False
        if (self.host, self.boot, self.pid_namespace) != (here.host, here.boot, here.pid_namespace):
            return None
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except (PermissionError, OverflowError):
            return None
        return started_ticks(self.pid) == self.started_ticks


def started_ticks(pid: int) -> str:
    """Return the process's start time in clock ticks since boot, or an empty string if it has ended."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[19] if fields and fields[0] != "Z" else ""


def read_claim(store: Store) -> Claim | None:
    """Return the claim in `store`, if any. Unfinished archives that were kept on purpose have none."""
    items = store.items()
    if STORED_MANIFEST_NAME in items or KEPT_NAME in items:
        return None
    for name in store.claim_names:
        if name in items and 0 < items[name].size <= MAX_CLAIM_BYTES:
            # The claim may vanish after the listing, since a run removes it when it finishes.
            with suppress(AbsentError, ValueError, msgspec.DecodeError):
                return msgspec.json.decode(store.get(name, items[name].size), type=Claim)
    return None


def put_claim(store: Store, claim: Claim) -> None:
    """Claim an empty place. Of several runs that try, at most one succeeds, and the others raise RunError."""
    with store.locked():
        store.put_if_absent(CLAIM_NAME, msgspec.json.encode(claim))
        if read_claim(store) != claim:
            raise busy(store.location)
        if set(store.items()) != {CLAIM_NAME}:
            store.remove([CLAIM_NAME])
            raise RunError(f"another run has written to {store.location}", "choose another place")


def release_claim(store: Store) -> None:
    """Give up the claim, and leave the backup as it is. A claim that the store does not let go is made void."""
    try:
        store.remove([CLAIM_NAME])
    except LockedError:
        store.put_if_absent(KEPT_NAME, b"")


def remove_unfinished(store: Store, *, keeps_claim: bool = False) -> None:
    """Remove an unfinished tar backup. The files that mark it as unfinished go last, and its claim last of all."""
    try:
        store.abort_uploads()
    finally:
        marks = [UNFINISHED_MANIFEST_NAME] if keeps_claim else [KEPT_NAME, UNFINISHED_MANIFEST_NAME, CLAIM_NAME]
        with suppress(AbsentError):
            names = [name for name in store.items() if is_backup_content(name) or name in marks]
            store.remove(sorted(names, key=lambda name: (name.endswith(UNFINISHED_SUFFIX), name == CLAIM_NAME)))


def remove_if_claimed_by(store: Store, claim: Claim) -> bool:
    """Remove the unfinished backup, unless another run has taken the place since that claim was read."""
    with store.locked():
        if is_unchanged := read_claim(store) == claim:
            remove_unfinished(store)
    return is_unchanged
