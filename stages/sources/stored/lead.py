"""What one reader does for all: it announces the backup, makes the last checks, and gives the manifest."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from bbpipe.contracts.directives import TurnBegins
from bbpipe.contracts.facts import BackupEnded, BackupStarted, Phase, Reused, Step
from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.archives import EDITABLE, MANIFEST, MANIFEST_NAME, UNKNOWN_SIZE, Entry
from bbpipe.pgformats.control import ControlFile
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestRewriter
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.wal import segments_of
from bbpipe.pipeline.context import Context
from bbpipe.repository.backup import OTHER_COPY_HINT
from bbpipe.repository.known_backup import KnownBackup, record_of_copy
from bbpipe.repository.listing import RANGES_PREFIX, Listing
from bbpipe.repository.merged import record_of_merge
from bbpipe.repository.stored_file import StoredFile
from bbpipe.stages.deferred.described import Described
from bbpipe.stages.filters.essentials import Essentials, chain_finding, check_recovery
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.sources.stored.chain.result import Result
from bbpipe.stages.sources.stored.reading import Reading


@dataclass(kw_only=True)
class Lead:
    chain: list[Reading]
    last_turn: Chain | None
    """Where the manifest goes if the readers take turns."""
    backups: list[KnownBackup]
    """What the repository knows of each backup of the chain."""
    started: BackupStarted
    result: Result | None
    """None if the files are passed on as they are."""
    outcome: Literal["restored", "copied", "merged"]
    turns: int
    kept_files: int
    """How many files the target has from an earlier run."""
    accepted: Collection[str]

    def announce(self, context: Context) -> None:
        context.post(Reused(self.kept_files, 0))
        context.post(self.started)
        context.post(Phase(Step.COPYING))

    def conclude(self, sink: FileSink, context: Context) -> None:
        """Call this once every reader has posted its `Essentials` for every backup."""
        met: list[list[Essentials]] = [[] for _ in self.chain]
        for each in context.all(Essentials):
            met[each.backup].append(each)
        *older, newest = map(partial(self._check_whole, context=context), self.chain, met)
        for reading, control in zip(self.chain, older, strict=False):
            # Without its pg_control, the records have shown the backup to be of the same cluster, and just like it.
            if newest and (finding := chain_finding(control or newest, newest)):
                reading.found(finding)
        if self.last_turn:
            sink = self.last_turn.build(context)
            sink.turn(TurnBegins(self.turns))
        self._give_manifest(sink, newest, met[-1], context)
        if self.last_turn:
            sink.finish()
        context.post(BackupEnded(self.backups[-1].end_lsn or 0, self.started.timeline))
        context.post(Phase(Step.FINISHING))

    def _check_whole(self, reading: Reading, met: list[Essentials], context: Context) -> ControlFile | None:
        """Look for the damage that no single reader can see. Gives the backup's pg_control, if that is intact."""
        listing, findings = reading.listing, list(reading.findings)
        if listing:
            findings += (f"{shown(path)} is missing" for path in listing.unseen() if path not in EDITABLE)
        if reading is self.chain[-1]:
            wal_paths = Counter(path for each in met for path in each.wal_paths)
            findings += (f"{shown(path)} is there twice" for path, count in wal_paths.items() if count > 1)
        for finding in findings:
            reading.found(finding)

        if reading.needs and not reading.needs.reads_control:
            return None
        control = next((each.control for each in met if each.control is not None), None)
        scans = {name: scan for each in met for name, scan in each.scans.items()}
        system_id = listing.summary.system_id if listing else None
        return check_recovery(
            control, system_id, reading.wal_ranges, scans, found=reading.found, accepted=self.accepted, context=context
        )

    def _give_manifest(
        self, sink: FileSink, control: ControlFile | None, met: list[Essentials], context: Context
    ) -> None:
        listing, stored = self.chain[-1].listing, self.chain[-1].backup.manifest
        if not (listing and stored):
            return
        if control:
            names = {os.fsdecode(os.path.basename(path)) for each in met for path in each.wal_paths}
            has_wal = names.issuperset(segments_of(listing.summary.wal_ranges, control.wal_segment_bytes))
            is_restored, record = self.outcome == "restored", self.backups[-1].record
            if record and record.has_wal and not (has_wal or is_restored):
                location = self.chain[-1].backup.store.location
                context.warn(
                    f"{location} has lost WAL that it was taken with, so this copy lacks it too", OTHER_COPY_HINT
                )
            record = record_of_copy(self.backups, listing.summary, control, has_wal=has_wal, is_restored=is_restored)
            context.post(Described(record_of_merge(record, self.backups) if self.outcome == "merged" else record))
        sink.open(Entry(MANIFEST, Kind.FILE, MANIFEST_NAME, UNKNOWN_SIZE, self.started.directory_mode & 0o666))
        for piece in self.result.manifest(stored) if self.result else _without_ranges(stored, listing):
            sink.write([memoryview(piece)])
        sink.close()


def _without_ranges(manifest: StoredFile, listing: Listing) -> Iterator[bytes]:
    """The manifest without the table of ranges that earlier releases put there. It does not hold for a new archive."""
    if not listing.has_ranges:
        return manifest.whole_in_chunks()
    encoder = ManifestEncoder(listing.summary.system_id)
    rewriter = ManifestRewriter(encoder, lambda file: None if file.path.startswith(RANGES_PREFIX) else file)
    return rewriter.pieces(manifest.whole_in_chunks())
