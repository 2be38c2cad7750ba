"""The sink that packs files into tar archives, which it gives onward as files of unknown size."""

import os
import tempfile
import time
from dataclasses import replace
from typing import IO

from pgformats.control import CONTROL_PATH
from pgformats.errors import FormatError
from pgformats.label import LABEL_PATH
from pgformats.recovery import RecoverySettings
from pgformats.tar import TERMINATOR, Kind, make_header, padding_bytes, resized_header
from pipeline.context import Context
from pipeline.errors import RunError
from stages.facts import BackupStarted, PrimaryConninfo
from stages.files.sink import (
    MAIN,
    MANIFEST,
    STORED,
    UNKNOWN_SIZE,
    WAL,
    Entry,
    FileSink,
    Filter,
    archive_name,
    put_file,
)

SPAN_BYTES = 32 << 20
_PADDING = memoryview(TERMINATOR)


class Pack(Filter):
    """With `spans`, the onward file is closed and opened again now and then, always before a header."""

    def __init__(self, onward: FileSink, context: Context, *, spans: bool) -> None:
        super().__init__(onward)
        self._context = context
        self._spans = spans
        self._archive: int | None = None
        self._span_bytes = 0
        self._member: Entry | None = None

    def add(self, entry: Entry) -> None:
        self._put_header(entry)

    def open(self, entry: Entry) -> None:
        if entry.archive in (MANIFEST, STORED):
            self._end_archive()
            self.onward.open(replace(entry, archive=MAIN, size=UNKNOWN_SIZE))
        else:
            self._put_header(entry)
            self._member = entry

    def close(self) -> None:
        if self._member:
            self.onward.write([_PADDING[: padding_bytes(self._member.size)]])
            self._member = None
        else:
            self.onward.close()

    def pause(self) -> None:
        # Small frames compress badly.
        if not self._spans:
            self.onward.pause()

    def finish(self) -> None:
        self._end_archive()
        self.onward.finish()

    def _put_header(self, entry: Entry) -> None:
        if entry.archive != self._archive:
            self._end_archive()
            self._begin_span(entry.archive)
        elif self._spans and (self._span_bytes >= SPAN_BYTES or entry.path == LABEL_PATH):
            # A label that comes last is found by its span.
            self.onward.close()
            self._begin_span(entry.archive)
        self.onward.write([memoryview(entry.header or _header_for(entry))])
        self._span_bytes += 512 + entry.size

    def _begin_span(self, archive: int) -> None:
        mode = self._context.wait(BackupStarted).directory_mode & 0o666
        self.onward.open(Entry(MAIN, Kind.FILE, archive_name(archive), UNKNOWN_SIZE, mode))
        self._archive, self._span_bytes = archive, 0

    def _end_archive(self) -> None:
        if self._archive is not None:
            self.onward.write([_PADDING])
            self.onward.close()
            self._archive = None


def _header_for(entry: Entry) -> bytes:
    owner = {"uid": os.geteuid(), "gid": os.getegid(), "mtime": max(0, int(entry.modified_seconds or time.time()))}
    try:
        return make_header(entry.kind, entry.path, entry.size, entry.mode, link_target=entry.link_target, **owner)
    except FormatError as error:
        raise RunError(str(error), "rename it, or use a directory target") from None


def resized(entry: Entry, size: int) -> Entry:
    return replace(entry, size=size, header=entry.header and resized_header(entry.header, size))


class OneArchive(Filter):
    """Puts all into base.tar, with pg_control and the manifest last, and those only if the backup is whole."""

    def __init__(self, onward: FileSink, context: Context) -> None:
        super().__init__(onward)
        self._context = context
        self._held: list[tuple[Entry, IO[bytes]]] = []
        self._spool: IO[bytes] | None = None

    def add(self, entry: Entry) -> None:
        self.onward.add(self._moved(entry))

    def open(self, entry: Entry) -> None:
        if entry.archive == MANIFEST or entry.manifest_path == CONTROL_PATH:
            self._spool = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
            self._held.append((replace(entry, archive=MAIN), self._spool))
        else:
            self.onward.open(self._moved(entry))

    def write(self, pieces: list[memoryview]) -> None:
        if self._spool:
            self._spool.writelines(pieces)
        else:
            self.onward.write(pieces)

    def close(self) -> None:
        if not self._spool:
            self.onward.close()
        self._spool = None

    def finish(self) -> None:
        if self._context.spoiled:
            self._context.warn("the archive lacks global/pg_control", "to use it anyway, back up with verify_pages off")
        for entry, spool in [] if self._context.spoiled else self._held:
            self.onward.open(resized(entry, spool.tell()))
            spool.seek(0)
            while data := spool.read(1 << 20):
                self.onward.write([memoryview(data)])
            self.onward.close()
        self.onward.finish()

    def _moved(self, entry: Entry) -> Entry:
        if entry.archive == MAIN or (entry.archive == STORED and entry.path.startswith(archive_name(MAIN))):
            return entry
        if entry.archive == WAL:
            return replace(entry, archive=MAIN, path=entry.manifest_path, header=b"")
        count = len(self._context.wait(BackupStarted).tablespaces) + 1
        raise RunError(
            f"can only write single tablespace to stdout, database has {count}", "back up to a folder or to S3"
        )


class AddRecovery(Filter):
    """Adds the recovery settings and their signal file at the end of the main archive."""

    def __init__(self, onward: FileSink, recovery: RecoverySettings, context: Context) -> None:
        super().__init__(onward)
        self._recovery = recovery
        self._context = context
        self._auto_conf = bytearray()
        self._holding: bytes | None = None
        self._mode = 0

    def open(self, entry: Entry) -> None:
        if entry.archive != MAIN and self._mode:
            self._add_files()
        if entry.archive == MAIN and entry.path in (b"postgresql.auto.conf", self._recovery.signal_name):
            self._holding = entry.path
            return
        if entry.archive == MAIN and entry.path == CONTROL_PATH:
            self._mode = entry.mode
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if not self._holding:
            self.onward.write(pieces)
        elif self._holding != self._recovery.signal_name:
            self._auto_conf += b"".join(pieces)

    def close(self) -> None:
        if not self._holding:
            self.onward.close()
        self._holding = None

    def finish(self) -> None:
        if self._mode:
            self._add_files()
        self.onward.finish()

    def _add_files(self) -> None:
        conninfo, present = self._context.latest(PrimaryConninfo), bytes(self._auto_conf)
        content = present + self._recovery.addition(present, conninfo.text if conninfo else None)
        put_file(self.onward, MAIN, b"postgresql.auto.conf", content, self._mode)
        put_file(self.onward, MAIN, self._recovery.signal_name or b"", b"", self._mode)
        self._mode = 0
