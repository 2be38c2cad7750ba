"""Recognises a stored backup, and learns what must be known before any of it is restored."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING

import msgspec

from bbpipe.formats.frames import SUFFIXES, Compression
from bbpipe.formats.map.blocks import MEMBER_PATH
from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, WAL, Entry
from bbpipe.pgformats.control import CONTROL_BYTES, CONTROL_PATH, ControlFile, parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.label import (
    LABEL_PATH,
    MAX_LABEL_BYTES,
    MAX_MAP_BYTES,
    TABLESPACE_MAP_PATH,
    BackupLabel,
    parse_label,
    parse_tablespace_map,
)
from bbpipe.pgformats.manifest import Glimpse, glimpse
from bbpipe.pgformats.recovery import PASSFILE_PATH
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.caching import cached
from bbpipe.pipeline.errors import DamageError, IdentityError
from bbpipe.pipeline.files import exists
from bbpipe.repository.encryption.keyring import NO_KEYS, Keyring
from bbpipe.repository.listing import read_summary
from bbpipe.repository.marker import MARKER_NAME
from bbpipe.repository.names import (
    AGE,
    ENCRYPTED_MANIFEST_NAME,
    PART_NAME,
    STORED_MANIFEST_NAME,
    UNFINISHED,
    UNFINISHED_MANIFEST_NAME,
    UNFINISHED_SUFFIX,
    archive_number,
    decrypted_name,
    is_expired,
)
from bbpipe.repository.record import (
    MAX_ENDING_BYTES,
    BackupRecord,
    find_record,
    holds_last_entry,
    manifest_checksum,
)
from bbpipe.repository.stored_file import StoredFile, stored_file
from bbpipe.repository.stores.base import AbsentError, Item, Store
from bbpipe.repository.stores.folder import Folder

if TYPE_CHECKING:
    from bbpipe.formats.map.blocks import MapPointer
    from bbpipe.formats.map.reader import BackupMap
    from bbpipe.repository.files.base import BackupFiles
    from bbpipe.repository.files.cache import Cache

OTHER_COPY_HINT = "use another copy or another backup; `bbpipe restore --salvage` restores what can be read"
_UNFINISHED_MANIFESTS = (UNFINISHED_MANIFEST_NAME, STORED_MANIFEST_NAME + ".tmp")
_LABEL_NAME = LABEL_PATH.decode()
_SMALL_MANIFEST_BYTES, _GLIMPSE_BYTES = 256 << 10, 16 << 10
"""A small manifest is read whole, which costs less than a second request. Of a larger one, only the ends are read."""
_CACHE_BYTES = 8 << 20
"""Enough for the frames that the few small files of one question lie in."""


class DamagedBackupError(DamageError):
    def __init__(self, location: str, finding: str) -> None:
        super().__init__(f"{location}: {finding}", OTHER_COPY_HINT)
        self.finding = finding


class StoredArchive(msgspec.Struct, frozen=True):
    file: StoredFile
    compression: Compression | None

    @property
    def is_encrypted(self) -> bool:
        return self.file.name.endswith(AGE)


class _Front(msgspec.Struct, frozen=True):
    label: bytes | None
    file_mode: int
    tablespace_map: bytes
    links: dict[int, bytes]


@dataclass(eq=False)
class Backup:
    """A plain or tar backup in a store, finished or not. Its details are read only when they are asked for.

    An encrypted one shows its objects as they are stored, and its readable manifest. `decrypted` shows what they hold.
    """

    store: Store
    items: dict[str, Item]
    archives: dict[int, StoredArchive]
    """The tar archives by number, in the server's order: tablespaces first and WAL last. A plain backup has none."""
    keyring: Keyring = NO_KEYS
    findings: list[str] = field(default_factory=list)
    """For the result of `decrypted`, the damage that was met in opening its objects."""

    @classmethod
    def find(cls, store: Store, keyring: Keyring = NO_KEYS) -> "Backup | None":
        """Return the backup that lies directly in `store`, finished or not, or None if there is none."""
        return cls.among(store, store.items(), keyring)

    @classmethod
    def among(cls, store: Store, items: dict[str, Item], keyring: Keyring = NO_KEYS) -> "Backup | None":
        """As `find`, for a folder that has been listed."""
        archives = {}
        for name in sorted(items):
            if (match := PART_NAME.fullmatch(name)) and not match["number"]:
                compression = next((key for key, suffix in SUFFIXES.items() if suffix == match["suffix"]), None)
                archives[archive_number(name)] = StoredArchive(stored_file(store, items, name), compression)
        if _LABEL_NAME in items and isinstance(store, Folder):
            return cls(store, items, {})
        # A killed run may leave a draft of a place's marker.
        drafts = [name for name in items if name.endswith(UNFINISHED_SUFFIX) and not name.startswith(MARKER_NAME)]
        if archives or drafts or STORED_MANIFEST_NAME in items:
            return cls(store, items, dict(sorted(archives.items(), reverse=True)), keyring)
        return None

    @cached
    def is_encrypted(self) -> bool:
        return any(decrypted_name(name.removesuffix(UNFINISHED_SUFFIX)) for name in self.items)

    @property
    def has_plain_data(self) -> bool:
        """An encrypted object beside them does not make a directory's files, or a plain archive, encrypted."""
        return not self.archives or any(PART_NAME.fullmatch(name) and not decrypted_name(name) for name in self.items)

    @cached
    def decrypted(self) -> "Backup":
        """The backup as it would be without encryption. This raises IdentityError if it cannot be opened."""
        if not self.is_encrypted:
            return self
        known = self.record.encrypted if self.record else None
        if not self.keyring.identity_paths:
            raise self.keyring.no_identity(self.store.location, known.recipients if known else ())
        from bbpipe.repository.encryption.store import DecryptingStore

        store = DecryptingStore(self.store, self.items, self.keyring, known)
        backup = Backup.find(store) or Backup(store, store.items(), {})
        backup.findings = list(store.findings)
        if known and ENCRYPTED_MANIFEST_NAME not in self.items:
            backup.findings.append(f"{ENCRYPTED_MANIFEST_NAME} is missing")
        return backup

    @property
    def last_written_seconds(self) -> float:
        return max(item.modified_seconds for item in self.items.values())

    @property
    def is_plain(self) -> bool:
        return _LABEL_NAME in self.items and not self.archives

    @property
    def is_finished(self) -> bool:
        if self.manifest and not is_expired(self.items):
            return not self.is_plain or not os.path.exists(self._local_path(CONTROL_PATH + UNFINISHED))
        if any(name in _UNFINISHED_MANIFESTS or name.endswith(UNFINISHED_SUFFIX) for name in self.items):
            return False
        return os.path.exists(self._local_path(CONTROL_PATH)) if self.is_plain else MAIN in self.archives

    @property
    def manifest(self) -> StoredFile | None:
        return stored_file(self.store, self.items, STORED_MANIFEST_NAME) if STORED_MANIFEST_NAME in self.items else None

    @property
    def has_run(self) -> bool:
        """Whether this is a data directory on which a server has been started, and so no longer a backup."""
        if self.archives or "PG_VERSION" not in self.items:
            return False
        return _LABEL_NAME not in self.items or "postmaster.pid" in self.items

    @cached
    def record(self) -> BackupRecord | None:
        """The record in the manifest, or None if pg_basebackup or a release that keeps no record took the backup."""
        with self.judging():
            return find_record(self._manifest_ends[1])

    @cached
    def map(self) -> "BackupMap | None":
        """The map of the data archives, or None if there is none, or they are no longer as they were written.

        This raises FormatError if the map's root is damaged, and IdentityError as `decrypted` does.
        """
        if self.decrypted is not self:
            return self.decrypted.map
        if not (pointer := self.map_pointer):
            return None
        from bbpipe.formats.map.reader import BackupMap

        found = BackupMap(self.archives[MAIN].file.reader_ending_at(pointer.offset + pointer.stored_bytes), pointer)
        return found if found.archives.keys() == self.archives.keys() - {WAL} else None

    @property
    def map_pointer(self) -> "MapPointer | None":
        """Where a decrypted backup's map lies, intact or not, if its archives are still as they were written."""
        record = self.record if MAIN in self.archives else None
        if not (record and record.map and record.map.is_readable):
            return None
        sizes = {archive.file.name: archive.file.size for archive in self.archives.values()}
        if any(sizes.get(name) != size for name, size in record.parts.items() if archive_number(name) != WAL):
            return None
        return record.map

    @property
    def manifest_ending(self) -> bytes:
        """The manifest's last bytes, or none if there is no manifest."""
        return self._manifest_ends[1]

    @property
    def checksum(self) -> str | None:
        """The checksum that the manifest gives for itself in its last line."""
        return manifest_checksum(self._manifest_ends[1])

    @cached
    def glimpse(self) -> Glimpse:
        head, tail = self._manifest_ends
        return glimpse(head or (self.manifest.read(0, _GLIMPSE_BYTES) if self.manifest else b""), tail)

    @property
    def written_seconds(self) -> float:
        """When the backup was written, by the store's clock. Copying it or removing its files changes this."""
        return int(self._first_item.modified_seconds)

    @property
    def _first_item(self) -> Item:
        return self.items.get(_LABEL_NAME) or min(self.items.values(), key=lambda each: each.modified_seconds)

    @property
    def started_seconds(self) -> float:
        """When the backup started, by the server's clock, or else when it was written.

        The time in backup_label is not used, since it names its zone only by an abbreviation, which can be ambiguous.
        """
        return self.record.started_seconds if self.record else self.glimpse.started_seconds or self.written_seconds

    @property
    def order_seconds(self) -> float:
        """The time by which this backup is ordered among others.

        Without a record, this is its start, but no later than its manifest was stored. That limit corrects for a server
        whose clock was ahead.
        """
        if self.record:
            return self.record.order_seconds
        if manifest := self.items.get(STORED_MANIFEST_NAME):
            return min(self.started_seconds, int(manifest.modified_seconds))
        # Rounded down, an unfinished backup could seem older than a finished one that it followed.
        return self.started_seconds if self.is_finished else self._first_item.modified_seconds

    @cached
    def control(self) -> ControlFile | None:
        """The backup's pg_control, or None if it cannot be had without reading a whole archive, or without a key."""
        with suppress(FormatError, DamagedBackupError, AbsentError, IdentityError), self.looking() as files:
            return parse_control(files.content(CONTROL_PATH, CONTROL_BYTES, may_scan=False) or b"")
        return None

    def find_system_id(self) -> int | None:
        """Look for the cluster's system identifier in the backup's WAL or its pg_control."""
        if WAL not in self.archives and self.control:
            return self.control.system_id
        with self.looking() as files:
            found = files.wal_system_id()
        return found or (self.control.system_id if self.control else None)

    def read_wal_segment(self, name: str, offset: int, length: int) -> bytes | None:
        """Read part of a WAL segment. Return None if the backup lacks it, or that takes much reading or a key."""
        from bbpipe.repository.files.search import AFFORDABLE_BYTES

        may_scan = self.is_plain or WAL in self.archives or self.archives[MAIN].file.size <= AFFORDABLE_BYTES
        with suppress(AbsentError, IdentityError), self.looking() as files:
            if file := files.find(b"pg_wal/" + name.encode(), may_scan=may_scan):
                return files.read(file, offset, length)
        return None

    @property
    def label_bytes(self) -> bytes:
        if self._front.label is None:
            raise self.damage("it has no backup_label")
        return self._front.label

    @cached
    def label(self) -> BackupLabel:
        with self.judging():
            return parse_label(self.label_bytes)

    @property
    def directory_mode(self) -> int:
        return 0o750 if self._front.file_mode & 0o070 else 0o700

    @cached
    def tablespaces(self) -> dict[int, bytes]:
        """Each tablespace's location on the source, by OID. One inside the data directory has a relative path."""
        with self.judging():
            mapped = parse_tablespace_map(self._front.tablespace_map)
        return {**{oid: b"pg_tblspc/%d" % oid for oid in self.archives if oid > MAIN}, **self._front.links, **mapped}

    def damage(self, finding: str) -> DamageError:
        return DamagedBackupError(self.store.location, finding)

    @contextmanager
    def judging(self) -> Iterator[None]:
        """Report a FormatError in the block as damage to this backup."""
        try:
            yield
        except FormatError as error:
            raise self.damage(str(error)) from None

    def walk(self) -> Iterator[Entry]:
        """Yield every file, directory and link of a plain backup, starting with its linked tablespaces."""
        for oid in self._front.links:
            # A link that leads nowhere is reported elsewhere.
            if exists(path := self._local_path(b"pg_tblspc/%d" % oid)):
                yield from _walk(path, b"", oid)
        yield from _walk(self._local_path(b""), b"", MAIN)

    def open_files(self, cache: "Cache[bytes]") -> "BackupFiles":
        """The files as they are stored. This raises IdentityError as `decrypted` does."""
        from bbpipe.repository.files.archived import ArchivedFiles
        from bbpipe.repository.files.plain import PlainFiles

        return PlainFiles(self) if self.is_plain else ArchivedFiles(self.decrypted, cache)

    @contextmanager
    def looking(self) -> Iterator["BackupFiles"]:
        """The files, for a few small reads that are not verified. Only where they lie is kept after the block."""
        with self.judging():
            files = self._files
            try:
                yield files
            finally:
                files.release()

    @cached
    def _files(self) -> "BackupFiles":
        from bbpipe.repository.files.cache import Cache

        return self.open_files(Cache(_CACHE_BYTES, len))

    @cached
    def _manifest_ends(self) -> tuple[bytes, bytes]:
        """The manifest's first bytes, and its last bytes from at least the start of its last entry.

        The first bytes are empty for a large manifest, where they would take a request of their own.
        """
        if not (manifest := self.manifest):
            return b"", b""
        is_small = manifest.size <= _SMALL_MANIFEST_BYTES
        tail = manifest.tail(manifest.size if is_small else _GLIMPSE_BYTES)
        if not is_small and not holds_last_entry(tail):
            tail = manifest.tail(MAX_ENDING_BYTES)
        checksum = manifest_checksum(tail)
        if not checksum or (is_small and checksum != sha256(tail[: tail.rfind(b"\n", 0, -1) + 1]).hexdigest()):
            # The manifest is damaged or has an unusual layout. The full decoder accepts every valid layout, and names
            # the cause of any damage.
            with self.judging():
                read_summary(manifest)
        if not is_small:
            return b"", tail
        return tail[:_GLIMPSE_BYTES], tail[-_GLIMPSE_BYTES:] if holds_last_entry(tail[-_GLIMPSE_BYTES:]) else tail

    @cached
    def _front(self) -> _Front:
        """What says how the backup is laid out."""
        if not self.is_plain and MAIN not in self.archives:
            raise self.damage("base.tar is missing")
        with self.looking() as files:
            file = files.find(LABEL_PATH)
            label = files.read(file, 0, MAX_LABEL_BYTES + 1) if file else None
            links = files.tablespace_links()
            tablespace_map = files.content(TABLESPACE_MAP_PATH, MAX_MAP_BYTES + 1, may_scan=False) or b""
        return _Front(label, file.mode if file else 0o600, tablespace_map, links)

    def _local_path(self, path: bytes) -> bytes:
        return os.path.join(os.fsencode(self.store.location), path)


def _walk(root: bytes, folder: bytes, archive: int) -> Iterator[Entry]:
    with os.scandir(os.path.join(root, folder)) as entries:
        for entry in entries:
            path = os.path.join(folder, entry.name)
            if entry.name == b"lost+found" or (archive == MAIN and path in (MANIFEST_NAME, PASSFILE_PATH, MEMBER_PATH)):
                continue
            status = entry.stat(follow_symlinks=archive == MAIN and path == b"pg_wal")
            mode = stat.S_IMODE(status.st_mode) & 0o777
            if stat.S_ISREG(status.st_mode):
                yield Entry(archive, Kind.FILE, path, status.st_size, mode)
            elif stat.S_ISDIR(status.st_mode):
                yield Entry(archive, Kind.DIRECTORY, path, 0, mode)
                yield from _walk(root, path, archive)
            elif stat.S_ISLNK(status.st_mode):
                yield Entry(archive, Kind.LINK, path, 0, mode, os.readlink(entry.path))
