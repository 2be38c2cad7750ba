"""Reads a whole archive, and finds what would stop a recovery."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from bbpipe.pgformats.wal import History, history_name
from bbpipe.pgformats.wal.walk import Outline
from bbpipe.pipeline.errors import DamageError, IdentityError, Problem
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery.fitness import foreign_wal, is_foreign, trail_from
from bbpipe.repository.recovery.way import unreadable_wal
from bbpipe.repository.recovery.windows import gaps_of
from bbpipe.repository.stores.base import AbsentError, ClosedError, in_parallel
from bbpipe.repository.wal.archive import UNREADABLE, StoredSegment, WalArchive
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.intake import parallel_segments
from bbpipe.repository.wal.names import HISTORY, timeline_of
from bbpipe.repository.wal.trail import Trail

GAP_PAUSE_SECONDS = 1.0
_NEW_BACKUP_HINT = "no recovery can pass there; take a new backup if there is none after it"


class ArchiveCheck:
    def __init__(self, archive: WalArchive, backups: Sequence[KnownBackup], threads: int | None) -> None:
        self.segments = 0
        self.warnings: list[Problem] = []
        self.unopened: list[Problem] = []
        """The problem of the first object that no identity opens. The check goes on with the other objects."""
        self._index = Index(archive)
        self._backups = backups
        self._threads = threads
        self._cold: list[str] = []

    def findings(self) -> Iterator[Finding]:
        index = self._index
        try:
            yield from self._damaged_histories()
            if index.segment_bytes:
                for era in index.eras:
                    for timeline in era.timelines:
                        yield from self._check_timeline(era, timeline)
                yield from self._gaps()
                yield from self._other_servers()
            if self._cold:
                text = f"{len(self._cold):,} archived file(s), from {min(self._cold)} on, were not checked"
                self.warnings.append(Problem(text, "they are in a storage class from which nothing can be read"))
        except DamageError as error:
            yield unreadable_wal(error)
        except IdentityError as error:
            self.unopened = self.unopened or error.problems

    def _damaged_histories(self) -> Iterator[Finding]:
        archive = self._index.archive
        for name in filter(HISTORY.fullmatch, self._index.folder_names):
            try:
                if archive.history(timeline_of(name)) and archive.keyring.identity_paths and timeline_of(name) > 1:
                    archive.read(name)
            except DamageError as error:
                yield unreadable_wal(error)
            except ClosedError:
                self._cold.append(name)

    def _check_timeline(self, index: Index, timeline: int) -> Iterator[Finding]:
        archive = index.archive
        if timeline not in (1, *index.promoted_timelines):
            text = f"{archive.store.location} has WAL of timeline {timeline}, but not {history_name(timeline)}"
            yield Finding(
                Code.WAL_GAP, text, "recovery cannot cross over to that timeline; push that file from its server"
            )
        before = _before_fork(index, index.history(timeline))
        threads, remaining = parallel_segments(self._threads, index.segment_bytes), index.ascending(timeline)
        while batch := list(islice(remaining, 8 * threads)):
            for outline in in_parallel(archive.store, self._read, batch, threads):
                if isinstance(outline, Finding):
                    yield outline
                elif outline and before and before.end_lsn == outline.lsn and not outline.follows(before):
                    text = f"{archive.location_of(outline.name)} does not go on from the segment before it"
                    yield Finding(Code.WAL_GAP, text, _NEW_BACKUP_HINT)
                before = outline if isinstance(outline, Outline) else None
                if outline is not None:
                    self.segments += 1

    def _read(self, stored: StoredSegment) -> Outline | Finding | None:
        """Read and check a segment. Return None if it has just expired or been superseded, or no identity opens it."""
        try:
            return self._index.archive.walk(stored.name)[0]
        except AbsentError:
            return None
        except (DamageError, ClosedError) as error:
            if not stored.item.is_archived:
                return unreadable_wal(error)
            self._cold.append(stored.name)
            return None
        except IdentityError as error:
            self.unopened = self.unopened or error.problems
            return None

    def _gaps(self) -> Iterator[Finding]:
        """Segments are stored side by side, so a gap counts only if a second look, after the reading, finds it too."""
        archive, gaps = self._index.archive, gaps_of(self._index, self._backups)
        if gaps:
            time.sleep(GAP_PAUSE_SECONDS)
            later = gaps_of(Index(archive), self._backups)
            gaps = [gap for gap in later if any(gap.first_segment <= each.last_segment for each in gaps)]
        for gap in gaps:
            text = f"{archive.store.location} lacks {gap}"
            if gap.follows_backup:
                yield Finding(Code.WAL_GAP, text, _NEW_BACKUP_HINT, facts={"segment": gap.first_segment})
            else:
                self.warnings.append(Problem(text, "no backup needs it"))

    def _other_servers(self) -> Iterator[Finding]:
        for backup in self._backups:
            if is_foreign(trail_from(self._index, backup), backup):
                yield foreign_wal(backup).finding


def _before_fork(index: Index, history: History) -> Outline | None:
    """The outline of the segment before a timeline's first. Any damage there is reported for its own timeline."""
    with suppress(*UNREADABLE):
        return Trail(index, history).outline_at(max(0, history.start_of(history.timeline) - index.segment_bytes))
    return None
