"""The note by which a run holds a folder or prefix until its backup is finished. Only a kill leaves it behind."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from bbpipe.pgformats.archives import MANIFEST_NAME
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, as_expected
from bbpipe.pipeline.host.attributes import read_text
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.names import ARCHIVE_NAME, UNFINISHED
from bbpipe.repository.stores.base import AbsentError, Store
from bbpipe.stages.facts import ClusterInfo

MAX_CLAIM_BYTES = 16384


class Claim(msgspec.Struct, frozen=True):
    """Names the supervisor, so that a later run on the same host can tell whether it is still alive."""

    token: str
    host: str
    boot: str
    pid_namespace: int
    pid: int
    started_ticks: str
    series: str | None = None
    """The target's path, if it has {time} in it."""
    parent_start: WalPoint | None = None
    """Of the backup that this one builds on."""
    slot: str | None = None
    """The replication slot that the run makes, on the cluster `system_id`."""
    system_id: int | None = None

    @classmethod
    def of_this_process(cls) -> "Claim":
        host = f"{socket.gethostname()} {read_text('/etc/machine-id')}"
        boot, pid = read_text("/proc/sys/kernel/random/boot_id"), os.getpid()
        return cls(os.urandom(16).hex(), host, boot, os.stat("/proc/self/ns/pid").st_ino, pid, _started_ticks(pid))

    def is_alive(self, store: Store) -> bool | None:
        """None where that cannot be known, as from another host or container."""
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
        return _started_ticks(self.pid) == self.started_ticks


def _started_ticks(pid: int) -> str:
    """Empty for a process that has ended."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[19] if fields and fields[0] != "Z" else ""


def read_claim(store: Store) -> Claim | None:
    """None if there is none, or if the archives were kept on purpose."""
    items = store.items()
    item = items.get(store.claim_name)
    if item and 0 < item.size <= MAX_CLAIM_BYTES and MANIFEST_NAME not in items:
        # A run that finishes just now removes its claim.
        with suppress(AbsentError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(store.read(Piece(store.claim_name, 0, item.size)), type=Claim)
    return None


def remove_unfinished(store: Store) -> None:
    """What marks the backup as unfinished goes last."""
    try:
        store.abort_uploads()
    finally:
        marks = (MANIFEST_NAME + UNFINISHED, store.claim_name)
        with suppress(AbsentError):
            names = [name for name in store.items() if ARCHIVE_NAME.fullmatch(name) or name in marks]
            store.remove(sorted(names, key=lambda name: (name.endswith(UNFINISHED), name == store.claim_name)))


def _remove_if_unchanged(store: Store, claim: Claim) -> bool:
    with store.locked():
        if is_unchanged := read_claim(store) == claim:
            remove_unfinished(store)
    return is_unchanged


@dataclass
class Claimant:
    """A run that is about to claim a place. The planner fills in its claim."""

    store: Store
    claim: Claim

    def abandoned(self) -> dict[Store, Claim]:
        """What killed runs have left here, and in the neighbours that are this job's to look after."""
        found, series = {}, self.claim.series
        for store, is_mine in self._places().items():
            with suppress(RunError):
                claim = read_claim(store)
                if claim and (is_mine or claim.series == series) and claim.is_alive(store) is False:
                    found[store] = claim
        return found

    def check(self, context: Context) -> bool:
        """True if the place holds what a killed run has left. It raises if another claim is in the way."""
        if self.claim.slot:
            self.claim = msgspec.structs.replace(self.claim, system_id=context.wait(ClusterInfo).system_id)
        store, items = self.store, self.store.items() if self.store.exists() else {}
        if store.claim_name not in items or MANIFEST_NAME in items:
            return False
        claim, discard = read_claim(store), f"`bbpipe discard {store.location}"
        if not claim or claim.is_alive(store) is not False:
            hint = f"if no run is writing it, remove it with {discard}`"
            raise RunError(f"{store.location} is not empty: it holds an unfinished backup", hint)
        if not self._may_remove(claim):
            hint = f"name it again in wal.slot, or remove both with {discard} --dsn DSN`"
            raise RunError(f'a killed run into {store.location} made replication slot "{claim.slot}"', hint)
        return True

    def remove_abandoned(self, context: Context) -> None:
        for store, claim in self.abandoned().items():
            try:
                if self._may_remove(claim) and _remove_if_unchanged(store, claim):
                    context.notice(f"removed the unfinished backup that a killed run had left in {store.location}")
            except (RunError, OSError) as error:
                if store is self.store:
                    raise
                cause = as_expected(error, "clean-up", context.debug)
                context.warn(f"what a killed run has left in {store.location} stays: {cause.message}", cause.hint)
            if store is not self.store:
                store.remove_if_empty()

    def _may_remove(self, claim: Claim) -> bool:
        """A claim is the only record of its replication slot, so it stays unless this run takes that over."""
        return not claim.slot or (claim.slot, claim.system_id) == (self.claim.slot, self.claim.system_id)

    def _places(self) -> dict[Store, bool]:
        """With False, only a claim of the same series counts."""
        places: dict[str, tuple[Store, bool]] = {}
        # The keys, or this user, may reach no further than the place itself.
        with suppress(RunError):
            parent = self.store.parent()
            places |= {each.location: (each, False) for each in (parent.folders() if self.claim.series else [])}
            places |= {each.location: (each, True) for each in parent.folders_with_uploads()}
        return dict((places | {self.store.location: (self.store, True)}).values())
