"""Copies what a second WAL archive lacks of the first. It replaces and removes nothing."""

from contextlib import suppress

from bbpipe.pgformats.wal import history_name
from bbpipe.pgformats.wal_walk import Outline
from bbpipe.pipeline.errors import DamageError, Problem
from bbpipe.repository.encryption.label import ObjectLabel
from bbpipe.repository.stores.base import AbsentError, ClosedError
from bbpipe.repository.stores.parallel import in_parallel
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.intake import OtherWalError, parallel_segments
from bbpipe.repository.wal.names import BACKUP_HISTORY, HISTORY, SEGMENT_FOLDER, STORED_SEGMENT

MAX_LISTED_PROBLEMS = 100


class ArchiveCopy:
    def __init__(self, source: WalArchive, target: WalArchive, parallel: int | None) -> None:
        self.files = self.bytes = 0
        self._source = source
        self._target = target
        self._parallel = parallel

    def run(self, *, dry_run: bool) -> None:
        """A damaged object is left out, and raises DamageError once all the others are copied."""
        index, there, problems = Index(self._source), Index(self._target), list[Problem]()
        self._require_same_wal(index, there)
        threads = parallel_segments(self._parallel, index.segment_bytes or 1)
        # History files go first, since a timeline's segments are of no use without its own.
        for folder in sorted(index.folder_names, key=lambda name: not HISTORY.fullmatch(name)):
            missing = self._missing(index, there, folder)
            for outcome in (
                [0] * len(missing) if dry_run else in_parallel(self._source.store, self._copy, missing, threads)
            ):
                if isinstance(outcome, Problem):
                    problems.append(outcome)
                elif outcome is not None:
                    self.files += 1
                    self.bytes += outcome
        DamageError.raise_for(problems[:MAX_LISTED_PROBLEMS])

    def _missing(self, index: Index, there: Index, folder: str) -> list[str]:
        """The names of the folder's small files that are not there, and of the segments of which less is there."""
        if not (SEGMENT_FOLDER.fullmatch(folder) or HISTORY.fullmatch(folder)):
            return []
        names, present = self._source.items_in(folder), self._target.items_in(folder)
        if names.keys() <= present.keys():
            return []
        small = [name for name in names if HISTORY.fullmatch(name) or BACKUP_HISTORY.fullmatch(name)]
        fuller = [
            stored.name
            for stored in index.fullest_in(folder).values()
            if not (other := there.find(stored.segment)) or other.rank < stored.rank
        ]
        return [*(name for name in small if name not in present), *fuller]

    def _copy(self, name: str) -> int | Problem | None:
        """Return the count of bytes, or None for an object that has expired meanwhile."""
        try:
            if match := STORED_SEGMENT.fullmatch(name):
                return self._source.from_fullest(match["segment"], self._copy_object)
            return self._copy_object(name)
        except AbsentError:
            return None
        except DamageError as error:
            return error.problems[0]

    def _copy_object(self, name: str) -> int:
        stored, keyring = self._source.read_stored(name), self._target.keyring
        label = stored.header and ObjectLabel.of(stored.header)
        if label and keyring.copies_as_is(label.recipients):
            self._target.put_stored(stored.note, stored.data)
        else:
            note, frame = self._source.opened(name, stored.data)
            if stored.header:
                keyring.require_encrypted_copy(self._source.location_of(name))
            self._target.put_noted(note, frame)
        return len(stored.data)

    def _require_same_wal(self, index: Index, there: Index) -> None:
        """Names alone would let the WAL of two servers be mixed. So compare the last segment that both have."""
        # A lifecycle rule may have moved the copies to where they cannot be read.
        with suppress(ClosedError):
            for timeline in index.histories.keys() & there.histories.keys():
                if index.history(timeline) != there.history(timeline):
                    raise self._other_wal(history_name(timeline))
        for timeline in index.timelines:
            shared = ((index.find(each.segment), each) for each in there.descending(timeline) if each.length is None)
            ours, theirs = next(((ours, each) for ours, each in shared if ours and ours.length is None), (None, None))
            with suppress(AbsentError, ClosedError):
                if ours and theirs and _records_of(index.outline(ours)) != _records_of(there.outline(theirs)):
                    raise self._other_wal(theirs.name)

    def _other_wal(self, name: str) -> OtherWalError:
        return OtherWalError(
            f"{self._target.location_of(name)} is there already, with other content",
            "the second place holds another server's WAL; copy to a new one",
        )


def _records_of(outline: Outline | None) -> tuple[str, str] | None:
    return (outline.digest, outline.edges) if outline else None
