"""The stage that reads a backup which is one tar, from stdin or from a file."""

import fcntl
import os
import re
import select
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from bbpipe.pgformats.archives import EDITABLE, MAIN, MANIFEST, MANIFEST_NAME, UNKNOWN_SIZE, Entry, is_listed
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.compression import compression_of
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.folders import NEVER_EMPTY, lost_folder_finding
from bbpipe.pgformats.label import LABEL_PATH, MAX_LABEL_BYTES, TABLESPACE_MAP_PATH, parse_label
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.recovery import SIGNAL_FILES
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.unpack import Unpacker
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import DamageError, Problem, UsageError, os_failure
from bbpipe.pipeline.memory import private_memory
from bbpipe.pipeline.messages import Phase
from bbpipe.pipeline.stage import Stage
from bbpipe.pipeline.throttle import Throttle
from bbpipe.repository.backup import OTHER_COPY_HINT
from bbpipe.stages.facts import BackupEnded, BackupStarted
from bbpipe.stages.filters.essentials import WatchEssentials, recovery_findings
from bbpipe.stages.filters.route import linked_tablespace, stray_link_finding
from bbpipe.stages.filters.verify import Verify
from bbpipe.stages.sink import FileSink, Filter, Select, SinkFactory, write_zeros
from bbpipe.stages.spool import give_spooled, new_spool

READ_BYTES = 1 << 20
_MAIN_ARCHIVE = re.compile(r"base\.tar(\.\w+)?")
_TABLESPACE_ARCHIVE = re.compile(r"\d+\.tar(\.\w+)?")


@dataclass(kw_only=True)
class ReadStream(Stage):
    """The manifest comes last, so the files are checked with the algorithm that the job names."""

    path: str | None
    """None for stdin."""
    checksums: Algorithm
    restores: bool
    needs_manifest: bool
    needs_wal: bool
    verifies_wal: bool
    lists_damage: bool
    max_rate: int | None
    sink: SinkFactory
    name: str = "read"

    def prepare(self, context: Context) -> None:
        self._where = self.path or "stdin"
        try:
            self._fd = os.open(self.path, os.O_RDONLY) if self.path else 0
        except OSError as error:
            raise os_failure("read", self._where, error) from None
        if os.isatty(self._fd):
            raise UsageError("stdin is a terminal, not an archive", "pipe a tar into this command")
        with suppress(OSError):
            fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, READ_BYTES)
        self._findings: list[str] = []
        if beside := self._tablespace_archives_beside():
            self._lacks_tablespaces(f"{beside[0]} lies beside it")

    def run(self, context: Context) -> None:
        sink = self.sink(context)
        wanted = Select(sink, lambda entry: entry.path not in SIGNAL_FILES) if self.restores else sink
        verify = Verify(wanted, self.checksums, context, OTHER_COPY_HINT, ignored=EDITABLE)
        watch = WatchEssentials(verify, verifies=self.needs_wal and self.verifies_wal)
        restorable = _Restorable(watch, self._found, self._lacks_tablespaces)
        # Only a copy into another tar may be an incremental backup: a verify is to fail whatever a restore would.
        members = _Members(restorable, context, must_be_full=self.restores or self.needs_manifest)
        self._unpack(members, context)
        findings = self._findings
        try:
            has_manifest = members.give_manifest()
        except FormatError as error:
            raise DamageError(f"{self._where}: {error}", OTHER_COPY_HINT) from None
        summary = verify.summary
        if has_manifest:
            findings += verify.conclude()
        elif self.needs_manifest:
            findings.append("it has no manifest, so it cannot be verified")
        elif not findings:
            context.warn(f"{self._where} has no manifest, so its files cannot be verified")
        ranges = summary.wal_ranges if summary else members.first_wal
        findings += recovery_findings(
            watch.control, summary.system_id if summary else None, ranges if self.needs_wal else [], watch.scans
        )
        findings += map(lost_folder_finding, restorable.unseen_folders)
        if findings:
            first, *more = (Problem(f"{self._where}: {finding}") for finding in findings)
            damage = DamageError(first.message, OTHER_COPY_HINT, more=more)
            if not self.lists_damage:
                raise damage
            context.spoil(damage)
        context.post(BackupEnded(ranges[0].end_lsn if summary else 0, ranges[0].timeline if summary else 0))
        sink.finish()

    def _found(self, finding: str) -> None:
        if not self.lists_damage:
            raise DamageError(f"{self._where}: {finding}", OTHER_COPY_HINT) from None
        self._findings.append(finding)

    def _lacks_tablespaces(self, evidence: str) -> None:
        finding = f"the cluster has tablespaces, which this one archive does not hold ({evidence})"
        is_salvage = self.restores and self.lists_damage
        if not is_salvage:
            raise UsageError(f"{self._where}: {finding}", "name the folder that holds all of the backup's archives")
        self._findings.append(finding)

    def _tablespace_archives_beside(self) -> list[str]:
        """Nothing in base.tar tells of a tablespace that lies inside the data directory."""
        folder, name = os.path.split(self.path or "")
        if _MAIN_ARCHIVE.fullmatch(name):
            with suppress(PermissionError):
                return sorted(filter(_TABLESPACE_ARCHIVE.fullmatch, os.listdir(folder)))
        return []

    def _unpack(self, members: "_Members", context: Context) -> None:
        chunks, start = self._chunks(context), b""
        while len(start) < 4 and (chunk := next(chunks, None)):
            start += chunk
        on_damage = (lambda error: self._found(str(error))) if self.lists_damage else None
        unpacker = Unpacker(MAIN, compression_of(start), members, context.meter.add_payload_bytes, on_damage=on_damage)
        try:
            for chunk in chain([memoryview(start)], chunks):
                unpacker.feed([chunk])
            unpacker.finish()
        except FormatError as error:
            self._found(str(error))
            members.break_off()

    def _chunks(self, context: Context) -> Iterator[memoryview]:
        buffer, throttle = private_memory(READ_BYTES), Throttle(self.max_rate, context)
        while True:
            with context.timed(context.starved):
                ready = select.select([self._fd], [], [], TICK_SECONDS)[0]
            if ready:
                if not (count := os.readv(self._fd, [buffer])):
                    return
                context.meter.add_bytes(count)
                context.meter.add_source_bytes(count)
                throttle.pace(count)
                yield buffer[:count]


class _Restorable(Select):
    """Reports and drops the members that could not be restored, or that would lead a server to its source's files."""

    def __init__(
        self, onward: FileSink, found: Callable[[str], None], lacks_tablespaces: Callable[[str], None]
    ) -> None:
        super().__init__(onward, self._is_restorable)
        self._found = found
        self._lacks_tablespaces = lacks_tablespaces
        self._unlisted: set[bytes] = set()
        self.unseen_folders = list(NEVER_EMPTY)

    def _is_restorable(self, entry: Entry) -> bool:
        path = entry.path
        if entry.kind is Kind.DIRECTORY or (entry.kind is Kind.LINK and path == b"pg_wal"):
            return True
        if entry.kind is Kind.LINK:
            if linked_tablespace(entry) is None:
                self._found(stray_link_finding(entry))
            else:
                self._lacks_tablespaces(f"it has the link {shown(path)}")
            return False
        # A server would make links from the map, to the tablespaces that its source is running on.
        if path == TABLESPACE_MAP_PATH and entry.size:
            self._lacks_tablespaces("its tablespace_map names them")
            return False
        # Verify finds the other files that come twice.
        if path in EDITABLE or not is_listed(path):
            if path in self._unlisted:
                self._found(f"{shown(path)} is there twice")
                return False
            self._unlisted.add(path)
        if path.startswith(NEVER_EMPTY) and (folder := os.path.dirname(path)) in self.unseen_folders:
            self.unseen_folders.remove(folder)
        return True


class _Members(Filter):
    """Announces the backup at its first member, reads its label, and keeps its manifest for last."""

    def __init__(self, onward: FileSink, context: Context, *, must_be_full: bool) -> None:
        super().__init__(onward)
        self._context = context
        self._must_be_full = must_be_full
        self._spool = new_spool()
        self._label = bytearray()
        self._entry: Entry | None = None
        self._missing_bytes = 0
        self._manifest: Entry | None = None
        self.has_started = False
        self.first_wal: list[WalRange] = []

    def add(self, entry: Entry) -> None:
        self._start(entry)
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        self._start(entry)
        self._entry, self._missing_bytes = entry, entry.size
        if entry.path != MANIFEST_NAME:
            self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        assert self._entry
        self._missing_bytes -= sum(map(len, pieces))
        if self._entry.path == MANIFEST_NAME:
            self._spool.writelines(pieces)
            return
        if self._entry.path == LABEL_PATH and len(self._label) <= MAX_LABEL_BYTES:
            self._label += b"".join(pieces)
        self.onward.write(pieces)

    def close(self) -> None:
        entry, self._entry = self._entry, None
        assert entry
        if entry.path == MANIFEST_NAME:
            self._manifest = entry
            return
        self.onward.close()
        if entry.path == LABEL_PATH:
            label = parse_label(bytes(self._label))
            self.first_wal = [WalRange(label.start.timeline, label.start.lsn, label.start.lsn + 1)]
            if label.parent_start and self._must_be_full:
                raise UsageError(
                    "the archive is an incremental backup, which cannot be restored or verified alone",
                    "unpack it into a folder beside its ancestors, and name that",
                )

    def break_off(self) -> None:
        if self._entry and self._entry.path != MANIFEST_NAME:
            write_zeros(self.onward, self._missing_bytes)
            self.onward.close()

    def give_manifest(self) -> bool:
        if not self.first_wal:
            raise FormatError("it has no backup_label, so it is not a base backup")
        if self._manifest:
            give_spooled(
                self.onward, Entry(MANIFEST, Kind.FILE, MANIFEST_NAME, UNKNOWN_SIZE, self._manifest.mode), self._spool
            )
        return self._manifest is not None

    def _start(self, entry: Entry) -> None:
        if not self.has_started:
            self.has_started = True
            self._context.post(BackupStarted(0, 0, [], None, 0o750 if entry.mode & 0o070 else 0o700))
            self._context.post(Phase("copying"))
