"""The object by which a run holds a prefix in S3 until its manifest is there."""

import os
import socket
from contextlib import suppress

import msgspec

from pipeline.host.attributes import read_text
from stages.files.sink import MANIFEST_NAME, UNFINISHED
from stages.storage.base import Piece
from stages.storage.s3 import ARCHIVE_OBJECT, Prefix

CLAIM_NAME = MANIFEST_NAME + UNFINISHED
MAX_CLAIM_BYTES = 4096


class Claim(msgspec.Struct, frozen=True):
    """Names the supervisor, so that a later run on the same host can tell whether it is still alive."""

    token: str
    host: str
    boot: str
    pid_namespace: int
    pid: int
    started_ticks: str

    @classmethod
    def of_this_process(cls) -> "Claim":
        host = f"{socket.gethostname()} {read_text('/etc/machine-id')}"
        boot, pid = read_text("/proc/sys/kernel/random/boot_id"), os.getpid()
        return cls(os.urandom(16).hex(), host, boot, os.stat("/proc/self/ns/pid").st_ino, pid, _started_ticks(pid))

    def is_orphan(self) -> bool:
        """False where that cannot be known: on another host, in another container, or after a reboot."""
        here = Claim.of_this_process()
        if (self.host, self.boot, self.pid_namespace) != (here.host, here.boot, here.pid_namespace):
            return False
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return True
        except (PermissionError, OverflowError):
            return False
        return _started_ticks(self.pid) != self.started_ticks


def _started_ticks(pid: int) -> str:
    """Empty for a process that has ended."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[19] if fields and fields[0] != "Z" else ""


def read_claim(store: Prefix) -> Claim | None:
    """None if there is none, or if the objects were kept on purpose."""
    items = store.items()
    if (
        MANIFEST_NAME not in items
        and 0 < (item := items[CLAIM_NAME].size if CLAIM_NAME in items else 0) <= MAX_CLAIM_BYTES
    ):
        with suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(store.read(Piece(CLAIM_NAME, 0, item)), type=Claim)
    return None


def remove_unfinished(store: Prefix) -> None:
    store.abort_uploads()
    store.remove([*filter(ARCHIVE_OBJECT.fullmatch, store.items()), CLAIM_NAME])


def orphans_beside(store: Prefix) -> list[Prefix]:
    """This prefix and its neighbours with open uploads, if a run that is now dead has claimed them."""
    place = store.parent()
    pages = place.pages("list_multipart_uploads")
    names = {
        upload["Key"].removeprefix(place.prefix).partition("/")[0]
        for page in pages
        for upload in page.get("Uploads", [])
    }
    locations = {store.location, *(f"{place.location}/{name}" for name in names if name.isprintable())}
    stores = (Prefix(location, store.settings) for location in sorted(locations))
    return [each for each in stores if (claim := read_claim(each)) and claim.is_orphan()]
