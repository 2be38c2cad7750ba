"""The stage that reads stored backups. Several run side by side, each taking the next task that is left."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import tee

from bbpipe.pgformats.archives import EDITABLE, MANIFEST, MANIFEST_NAME, UNKNOWN_SIZE, Entry
from bbpipe.pgformats.control import ControlFile, parse_control
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.unpack import Unpacker
from bbpipe.pgformats.wal import segments_of
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError, Problem
from bbpipe.pipeline.memory import SharedCounter
from bbpipe.pipeline.messages import Fact, Phase
from bbpipe.pipeline.reads import ReadSettings, Unreadable
from bbpipe.pipeline.stage import Stage
from bbpipe.pipeline.throttle import Throttle
from bbpipe.repository.backup import OTHER_COPY_HINT, Backup
from bbpipe.repository.listing import Listing
from bbpipe.repository.member import Member, record_of_copy
from bbpipe.stages.described import Described
from bbpipe.stages.facts import BackupEnded, BackupStarted, Reused, Verified
from bbpipe.stages.filters.check import Check
from bbpipe.stages.filters.combine import Combination, Combine
from bbpipe.stages.filters.essentials import Essentials, WatchEssentials, chain_findings, recovery_findings
from bbpipe.stages.filters.journal.keeper import await_durable
from bbpipe.stages.filters.journal.restoring import Restoring
from bbpipe.stages.sink import FileSink, SinkFactory
from bbpipe.stages.sources.stored.tasks import Files, Members, Task
from bbpipe.stages.workdir.journal import Journal
from bbpipe.stages.workdir.records import State

Chunks = Iterator[memoryview | Unreadable]


class _Ready(Fact, frozen=True):
    """One reader's files are durable up to that backup of the chain."""

    reader: str
    backup: int

    @property
    def key(self) -> str:
        return self.reader


class _Done(Fact, frozen=True):
    """One reader has posted all its `Essentials`."""


@dataclass
class Reading:
    """One backup of the chain, and the work that it makes."""

    backup: Backup
    listing: Listing | None
    tasks: list[Task]
    findings: list[str]
    """The damage that planning came across."""
    wal_ranges: list[WalRange]
    """The WAL that must be in it."""
    next_task: SharedCounter = field(default_factory=SharedCounter)


@dataclass(kw_only=True)
class Read(Stage):
    """The reader that `leads` announces the backup, makes the last checks, and gives the manifest."""

    name: str
    leads: bool
    readers: int
    chain: list[Reading]
    members: list[Member]
    """What is known of each backup of the chain."""
    started: BackupStarted
    combination: Combination | None
    """None to pass the files on as they are."""
    lists_damage: bool
    """Go on after damage, and fail at the end."""
    verifies_wal: bool
    settings: ReadSettings
    max_rate: int | None
    """This reader's share of the job's."""
    sink: SinkFactory
    journal: Journal | None
    state: State
    """What an earlier run has done."""

    def run(self, context: Context) -> None:
        self._context = context
        self._problems: list[Problem] = []
        self._throttle = Throttle(self.max_rate, context)
        sink = self.sink(context)
        self._restoring = Restoring(self.journal, self.state, sink, context) if self.journal else None
        sink = self._restoring or sink
        if self.leads:
            context.post(Reused(len(self.state.kept), 0))
            context.post(self.started)
            context.post(Phase("copying"))
        for number, reading in enumerate(self.chain):
            if number and self.combination:
                self._await_writes(sink, number)
            self._read_backup(number, reading, sink)
        context.post(_Done())
        if self.leads:
            context.wait_until(lambda: len(context.all(_Done)) == self.readers)
            control = self._check_chain()
            self._give_manifest(sink, control)
            context.post(BackupEnded(self.members[-1].end_lsn or 0, self.started.timeline))
            context.post(Phase("finishing"))
        if self._problems:
            first, *more = self._problems
            context.spoil(DamageError(first.message, first.hint, more=more))
        sink.finish()

    def _await_writes(self, sink: FileSink, number: int) -> None:
        """A patch must not overtake the file under it, which any reader may have written."""
        context = self._context
        if self._restoring:
            self._restoring.flush()
            self._restoring.level = number
        else:
            sink.mark(number)
            await_durable(number, context)
        context.post(_Ready(self.name, number))
        context.wait_until(lambda: sum(each.backup >= number for each in context.all(_Ready)) == self.readers)

    def _read_backup(self, number: int, reading: Reading, sink: FileSink) -> None:
        def found(finding: str) -> None:
            self._found(reading, finding)

        sink = Combine(sink, self.combination, number, found) if self.combination else sink
        watch = WatchEssentials(sink, verifies=self.verifies_wal and bool(reading.wal_ranges))
        check = Check(watch, reading.listing, found)
        ahead, tasks = tee(_claimed(reading, {} if number else self.state.tasks))
        pieces = (piece for task in ahead for piece in task.pieces)
        chunks = reading.backup.store.stream(pieces, self.settings, self._context)
        for task in tasks:
            if isinstance(task, Files):
                self._read_files(task, chunks, check, reading)
            else:
                self._read_members(task, chunks, check, reading)
            if self._restoring and not number:
                self._restoring.end_task(task.key, check.paths)
            check.paths = []
        self._context.post(Verified(check.verified_files))
        self._context.post(Essentials(number, watch.control, watch.scans, watch.wal_paths))

    def _read_files(self, task: Files, chunks: Chunks, check: Check, reading: Reading) -> None:
        for entry in task.entries:
            if entry.kind is not Kind.FILE:
                check.add(entry)
                continue
            check.open(entry)
            for chunk in self._take(chunks, entry.size):
                if isinstance(chunk, Unreadable):
                    self._found(reading, chunk.cause)
                    chunk = memoryview(bytes(chunk.length))
                check.write([chunk])
            self._context.meter.add_payload_bytes(entry.size)
            check.close()

    def _read_members(self, task: Members, chunks: Chunks, check: Check, reading: Reading) -> None:
        def damaged(error: FormatError) -> None:
            self._found(reading, f"{task.stored.file.name.decode()}: {error}")

        count = self._context.meter.add_payload_bytes
        unpacker = Unpacker(task.archive, task.stored.compression, check, count, span=task.is_span, on_damage=damaged)
        mine = self._take(chunks, sum(piece.length for piece in task.pieces))
        try:
            for chunk in mine:
                if isinstance(chunk, Unreadable):
                    self._found(reading, chunk.cause)
                    chunk = memoryview(bytes(chunk.length))
                unpacker.feed([chunk])
            unpacker.finish()
        except FormatError as error:
            damaged(FormatError(f"{error}{check.place}"))
            check.break_off()
            for _ in mine:
                pass

    def _take(self, chunks: Chunks, size: int) -> Chunks:
        meter = self._context.meter
        while size:
            chunk = next(chunks)
            size -= len(chunk)
            meter.add_bytes(len(chunk))
            meter.add_source_bytes(len(chunk))
            self._throttle.pace(len(chunk))
            yield chunk

    def _check_chain(self) -> ControlFile | None:
        """Gives the newest backup's pg_control, if that is intact."""
        met: list[list[Essentials]] = [[] for _ in self.chain]
        for each in self._context.all(Essentials):
            met[each.backup].append(each)
        *older, newest = map(self._check_whole, self.chain, met)
        for reading, control in zip(self.chain, older, strict=False):
            for finding in chain_findings(control, newest) if control and newest else ():
                self._found(reading, finding)
        return newest

    def _check_whole(self, reading: Reading, met: list[Essentials]) -> ControlFile | None:
        listing = reading.listing
        control = next((each.control for each in met if each.control is not None), None)
        wal_paths = Counter(path for each in met for path in each.wal_paths if reading is self.chain[-1])
        scans = {name: scan for each in met for name, scan in each.scans.items()}
        findings = [
            *reading.findings,
            *(f"{shown(path)} is missing" for path in (listing.unseen() if listing else []) if path not in EDITABLE),
            *(f"{shown(path)} is there twice" for path, count in wal_paths.items() if count > 1),
            *recovery_findings(control, listing.summary.system_id if listing else None, reading.wal_ranges, scans),
        ]
        for finding in findings:
            self._found(reading, finding)
        with suppress(FormatError):
            return parse_control(control or b"")
        return None

    def _give_manifest(self, sink: FileSink, control: ControlFile | None) -> None:
        newest = self.chain[-1]
        if newest.listing and (stored := newest.backup.manifest):
            if control:
                summary = newest.listing.summary
                met = (each for each in self._context.all(Essentials) if each.backup == len(self.chain) - 1)
                names = {os.fsdecode(os.path.basename(path)) for each in met for path in each.wal_paths}
                has_wal = names.issuperset(segments_of(summary.wal_ranges, control.wal_segment_bytes))
                record = record_of_copy(
                    self.members, summary, control, has_wal=has_wal, is_restored=bool(self.combination)
                )
                self._context.post(Described(record))
            sink.open(Entry(MANIFEST, Kind.FILE, MANIFEST_NAME, UNKNOWN_SIZE, self.started.directory_mode & 0o666))
            for piece in self.combination.manifest(stored) if self.combination else stored.chunks():
                sink.write([memoryview(piece)])
            sink.close()

    def _found(self, reading: Reading, finding: str) -> None:
        error = reading.backup.damage(finding)
        if finding.startswith("WAL segment"):
            hint = 'if the WAL is in an archive, set target.recovery.restore_command, or wal.method = "none"'
            error = DamageError(error.message, hint)
        if not self.lists_damage:
            raise error
        self._problems.append(Problem(error.message, None if error.hint == OTHER_COPY_HINT else error.hint))


def _claimed(reading: Reading, done: Mapping[bytes, list[bytes]]) -> Iterator[Task]:
    while (number := reading.next_task.take()) < len(reading.tasks):
        task, listing = reading.tasks[number], reading.listing
        if not (done and task.key in done):
            yield task
        elif listing:
            for path in filter(listing.__contains__, done[task.key]):
                listing.see(path)
