"""Copies what a second WAL archive lacks of the first. It replaces and removes nothing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from bbpipe.pipeline.errors import DamageError, Problem, encodable
from bbpipe.repository.encryption.stamp import ObjectStamp
from bbpipe.repository.encryption.unencrypted import unencrypted
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.marker import is_copy_of
from bbpipe.repository.stores.base import AbsentError, ClosedError, Item, in_parallel
from bbpipe.repository.wal.archive import StoredObject, WalArchive
from bbpipe.repository.wal.comparison import Comparison
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.intake import parallel_segments
from bbpipe.repository.wal.names import BACKUP_HISTORY, HISTORY, SEGMENT_FOLDER, STORED_SEGMENT

MAX_LISTED_PROBLEMS = 100
COPY_AGAIN_HINT = "move it out of the place, and run the copy again"
_EMPTY_PLACE_HINT = "to encrypt everything anew, copy it to an empty place"


class ArchiveCopy:
    def __init__(
        self, source: WalArchive, target: WalArchive, parallel: int | None, is_wanted: Callable[[str], bool]
    ) -> None:
        self.files = self.bytes = 0
        self.warnings: list[Problem] = []
        self.source = source
        self.target = target
        self._parallel = parallel
        self._is_wanted = is_wanted
        self._source_index, self._target_index = Index(source), Index(target)
        self._comparison = Comparison(self._source_index, self._target_index)

    def check(self) -> list[Finding]:
        """What speaks against the copy. Raises OtherWalError if the target is seen to have another server's WAL."""
        self._comparison.require_same_wal()
        findings = [*self._check_keys(), *self._plain_originals()]
        timelines = self._comparison.unproved_timelines()
        if timelines and not is_copy_of(self.target.place, self.source.place):
            findings.append(
                Finding(
                    Code.UNPROVED_WAL,
                    f"the two places have no segment of timeline {timelines[0]} in common, "
                    "so nothing shows that their WAL is of one server",
                    "the WAL of another server needs a place of its own",
                    if_accepted="copy it as the WAL of the same server",
                    facts={"timeline": timelines[0]},
                )
            )
        return findings

    def run(self, *, dry_run: bool) -> None:
        """Call `check` first. A damaged object is left out, and raises DamageError once all the others are copied."""
        source_index = self._source_index
        problems: list[Problem] = []
        threads = parallel_segments(self._parallel, source_index.segment_bytes or 1)
        # History files go first, since a timeline's segments are of no use without its history.
        for folder in [
            *filter(HISTORY.fullmatch, source_index.folder_names),
            *filter(SEGMENT_FOLDER.fullmatch, source_index.folder_names),
        ]:
            originals, copies = self.source.items_in(folder), self.target.items_in(folder)
            problems += self._cut_copies(originals, copies)
            missing = self._wanted(folder, originals.keys() - copies.keys())
            if dry_run:
                self.files += len(missing)
                continue
            for outcome in in_parallel(self.source.store, self._copy, missing, threads):
                if isinstance(outcome, Problem):
                    problems.append(outcome)
                elif outcome is not None:
                    self.files += 1
                    self.bytes += outcome
        named = {problem.message for problem in problems}
        problems += [problem for problem in self._comparison.damage if problem.message not in named]
        DamageError.raise_for(problems[:MAX_LISTED_PROBLEMS])

    def _wanted(self, folder: str, absent: set[str]) -> list[str]:
        """Of a folder's `absent` names, those of the small files, and of the segments of which the target has less."""
        if not absent:
            return []
        small = [name for name in sorted(absent) if HISTORY.fullmatch(name) or BACKUP_HISTORY.fullmatch(name)]
        fuller = [
            stored.name
            for stored in self._source_index.fullest_in(folder).values()
            if not (other := self._target_index.find(stored.segment)) or other.rank < stored.rank
        ]
        return list(filter(self._is_wanted, small + fuller))

    def _copy(self, name: str) -> int | Problem | None:
        """Return the count of bytes, or None for an object that has expired meanwhile."""
        try:
            stored = self._read(name)
            return None if stored is None else self._put(stored)
        except DamageError as error:
            return error.problems[0]

    def _read(self, name: str) -> StoredObject | None:
        with suppress(AbsentError):
            if match := STORED_SEGMENT.fullmatch(name):
                return self.source.from_fullest(match["segment"], self.source.read_stored)
            return self.source.read_stored(name)
        return None

    def _put(self, stored: StoredObject) -> int:
        name, keyring = stored.note.name, self.target.keyring
        self.source.require_trusted(name, stored.data)
        stamp = stored.header and ObjectStamp.of(stored.header)
        if stamp and keyring.copies_as_is(stamp.recipients):
            self.target.put_stored(stored.note, stored.data)
        else:
            note, frame = self.source.opened(name, stored.data)
            if stored.header:
                keyring.require_encryption(self.source.location_of(name))
            self.target.put(note, frame)
        return len(stored.data)

    def _cut_copies(self, originals: Mapping[str, Item], copies: Mapping[str, Item]) -> Iterator[Problem]:
        """Find the copies that were cut short. One with fewer recipients is smaller too, so only its note can tell."""
        for name, copy in copies.items():
            if name in originals and copy.size < originals[name].size:
                try:
                    with suppress(AbsentError, ClosedError):
                        if STORED_SEGMENT.fullmatch(name):
                            self.target.outline(name, copy.size)
                        else:
                            self.target.read_stored(name)
                except DamageError as error:
                    yield Problem(error.message, COPY_AGAIN_HINT)

    def _plain_originals(self) -> Iterator[Finding]:
        """The oldest segment to be copied shows a place that was once plain. Any other is refused when it is read."""
        stored = self._source_index.oldest_first()
        missing = (each for each in stored if self._is_wanted(each.name) and not self._target_index.find(each.segment))
        with suppress(AbsentError, ClosedError):
            oldest = next(missing, None) if self.source.keyring.refuses_plain else None
            if oldest and not self.source.is_encrypted(oldest.name):
                yield unencrypted(self.source.location_of(oldest.name))

    def _check_keys(self) -> Iterator[Finding]:
        """See whether the WAL that the target has already is encrypted as asked. The oldest stands for all."""
        keyring = self.target.keyring
        kept = (each for each in self._target_index.oldest_first() if self._source_index.find(each.segment))
        with suppress(AbsentError, ClosedError, DamageError):
            if keyring.encrypts and (oldest := next(kept, None)):
                what = f"WAL such as {self.target.location_of(oldest.name)}"
                if not self.target.is_encrypted(oldest.name):
                    yield plain_copy_finding(what)
                elif not keyring.has_recipients(self.target.recipients_of(oldest.name)):
                    self.warnings.append(other_keys_warning(what))


def plain_copy_finding(what: str) -> Finding:
    return Finding(
        Code.PLAIN_TEXT,
        encodable(f"{what} is there already in plain text, and would stay so"),
        _EMPTY_PLACE_HINT,
        if_accepted="encrypt only what is new",
    )


def other_keys_warning(what: str) -> Problem:
    return Problem(
        f"{what} is there already, and stays as it is: not encrypted to just these recipients", _EMPTY_PLACE_HINT
    )
