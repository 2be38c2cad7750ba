"""Recognises a stored backup, and learns what must be known before any of it is restored."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING

import msgspec

from bbpipe.formats.frames import SUFFIXES, TAIL_BYTES, Compression, decode_index, measure_index
from bbpipe.formats.map.blocks import MEMBER_PATH
from bbpipe.formats.unpack import Unpacker
from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, WAL, Entry
from bbpipe.pgformats.control import CONTROL_BYTES, CONTROL_PATH, ControlFile, parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.label import (
    LABEL_PATH,
    MAX_MAP_BYTES,
    TABLESPACE_MAP_PATH,
    BackupLabel,
    parse_label,
    parse_tablespace_map,
)
from bbpipe.pgformats.manifest import Glimpse, glimpse
from bbpipe.pgformats.recovery import PASSFILE_PATH
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind
from bbpipe.pipeline.caching import cached
from bbpipe.pipeline.errors import DamageError, IdentityError
from bbpipe.pipeline.files import exists
from bbpipe.pipeline.reads import Piece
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
from bbpipe.repository.peek import Peek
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
    from bbpipe.formats.map.reader import BackupMap

OTHER_COPY_HINT = "use another copy or another backup; `bbpipe restore --salvage` restores what can be read"
_UNFINISHED_MANIFESTS = (UNFINISHED_MANIFEST_NAME, STORED_MANIFEST_NAME + ".tmp")
_LABEL_NAME = LABEL_PATH.decode()
_SMALL_MANIFEST_BYTES, _GLIMPSE_BYTES = 256 << 10, 16 << 10
"""A small manifest is read whole, which costs less than a second request. Of a larger one, only the ends are read."""
_ENDING_BYTES = 1 << 20
_AFFORDABLE_BYTES = 64 << 20
"""The most of a main archive that is worth reading to find one small file in it."""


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
        record = self.record if MAIN in self.archives else None
        if not (record and record.map and record.map.is_readable):
            return None
        sizes = {archive.file.name: archive.file.size for archive in self.archives.values()}
        if any(sizes.get(name) != size for name, size in record.parts.items() if archive_number(name) != WAL):
            return None
        from bbpipe.formats.map.reader import BackupMap

        found = BackupMap(self.archives[MAIN].file.read, record.map)
        return found if found.archives.keys() == self.archives.keys() - {WAL} else None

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
        with suppress(FormatError, AbsentError, IdentityError):
            if self.is_plain:
                return parse_control(self.store.read(Piece(CONTROL_PATH, 0, CONTROL_BYTES)))
            return parse_control(self._ending.files.get(CONTROL_PATH, b""))
        return None

    def find_system_id(self) -> int | None:
        """Look for the cluster's system identifier in the backup's WAL or its pg_control."""
        if WAL in self.archives and (found := self.peek(WAL, lambda peek: bool(peek.wal_system_id)).wal_system_id):
            return found
        if self.control:
            return self.control.system_id
        return None if self.is_plain else self._ending.wal_system_id

    def read_wal_segment(self, name: str, offset: int, length: int) -> bytes | None:
        """Read part of a WAL segment. Return None if the backup lacks it, or that takes much reading or a key."""
        piece = Piece(b"pg_wal/" + name.encode(), offset, length)
        if self.is_plain:
            with suppress(AbsentError):
                return self.store.read(piece)
        elif WAL in self.archives or self.archives[MAIN].file.size <= _AFFORDABLE_BYTES:
            archive = WAL if WAL in self.archives else MAIN
            with suppress(IdentityError):
                peek = self.peek(archive, lambda peek: piece.name in peek.files, piece)
                return peek.files.get(piece.name)
        return None

    @property
    def label_bytes(self) -> bytes:
        if LABEL_PATH not in self._front.files:
            raise self.damage("it has no backup_label")
        return self._front.files[LABEL_PATH]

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
            mapped = parse_tablespace_map(self._front.files.get(TABLESPACE_MAP_PATH, b""))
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

    def peek(
        self, archive: int, enough: Callable[[Peek], bool] = lambda peek: False, wanted: Piece | None = None
    ) -> Peek:
        """Read an archive from its start until `enough` is true of what was seen. No file is verified."""
        peek, stored = Peek(wanted), self.decrypted.archives[archive]
        unpacker = Unpacker(archive, stored.compression, peek, lambda count: None)
        try:
            for chunk in stored.file.chunks():
                unpacker.feed([memoryview(chunk)])
                if enough(peek):
                    break
        except FormatError as error:
            if not enough(peek):
                raise self.damage(f"{stored.file.name}: {error}") from None
        return peek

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
    def _front(self) -> Peek:
        """The label, the tablespace map and the tablespace links, found with as little reading as possible."""
        if self.is_plain:
            return self._plain_front()
        if MAIN not in self.archives:
            raise self.damage("base.tar is missing")
        wanted = {oid for oid in self.archives if oid > MAIN}

        def enough(peek: Peek) -> bool:
            # The server sends the label and the tablespace map first. Another tool's tar may have them anywhere.
            files = peek.files
            return LABEL_PATH in files and (TABLESPACE_MAP_PATH in files or wanted <= peek.links.keys())

        # A server sends the label first, but a local backup stores it last. So if the archive starts with another file,
        # try its end before reading all of it.
        start = self.peek(MAIN, lambda peek: enough(peek) or peek.paths[:1] not in ([], [LABEL_PATH]))
        if enough(start):
            return start
        return self._ending if enough(self._ending) else self.peek(MAIN, enough)

    @cached
    def _ending(self) -> Peek:
        """A peek at the last members of the main archive. It is empty if the archive is compressed without an index."""
        peek, stored = Peek(), self.decrypted.archives[MAIN]
        file, compression = stored.file, stored.compression
        ending = b""
        with suppress(FormatError):
            if not compression:
                tail = file.tail(_ENDING_BYTES + file.size % BLOCK_BYTES)
                for name in (LABEL_PATH + b"\0", CONTROL_PATH + b"\0"):
                    starts = [start for start in range(0, len(tail), BLOCK_BYTES) if tail.startswith(name, start)]
                    ending = ending or tail[max(starts, default=len(tail)) :]
            elif index_bytes := measure_index(compression, file.tail(TAIL_BYTES)):
                for span in decode_index(compression, file.tail(index_bytes), file.size)[-1:]:
                    ending = file.read(span.offset, min(span.stored_bytes, _AFFORDABLE_BYTES))
            Unpacker(MAIN, compression, peek, lambda count: None, span=True).feed([memoryview(ending)])
        return peek

    def _plain_front(self) -> Peek:
        front = Peek()
        front.file_mode = os.stat(self._local_path(LABEL_PATH)).st_mode
        for path in (LABEL_PATH, TABLESPACE_MAP_PATH):
            if path.decode() in self.items:
                front.files[path] = self.store.read(Piece(path, 0, MAX_MAP_BYTES + 1))
        links = self._local_path(b"pg_tblspc")
        for name in os.listdir(links) if os.path.isdir(links) else []:
            if name.isdigit() and os.path.islink(link := os.path.join(links, name)):
                front.links[int(name)] = os.path.normpath(os.path.join(links, os.readlink(link)))
        return front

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
