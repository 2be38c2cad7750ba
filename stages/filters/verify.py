"""Checks passing files against their manifest: at once if it is known, or at the end if it comes after them."""

from collections.abc import Callable

from bbpipe.contracts.directives import SMALL_FILE_BYTES
from bbpipe.contracts.facts import Verified
from bbpipe.contracts.news import MAX_TASK_FILES, BackupPassed, CutShort, ManifestEnded, News, TaskEnded
from bbpipe.contracts.sink import FileSink, Filter, write_summed
from bbpipe.pgformats.archives import EDITABLE, MANIFEST, Entry, is_listed
from bbpipe.pgformats.checksums import Algorithm, Checksum, crc32c_share, new_checksum
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.manifest import ManifestDecoder, ManifestFile
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError, Problem, UsageError
from bbpipe.pipeline.path_map import PathMap
from bbpipe.repository.listing import Listing
from bbpipe.stages.filters.part_tally import PartTally

MAX_LISTED = 20
_SIZE_BYTES = 6


def _mismatch(expected: ManifestFile, size: int, digest: bytes) -> str | None:
    """Say how a file differs from its entry in the manifest, or return None if it does not."""
    if size != expected.size:
        return f"{shown(expected.path)} has {size} bytes, but the manifest says {expected.size}"
    if digest != expected.digest:
        return f"{shown(expected.path)} does not match its checksum in the manifest"
    return None


def fail_for(findings: list[str], hint: str) -> None:
    """Raise one DamageError that lists the findings, up to `MAX_LISTED` of them."""
    listed = findings[:MAX_LISTED]
    if len(findings) > MAX_LISTED:
        listed.append(f"and {len(findings) - MAX_LISTED} more")
    DamageError.raise_for([*map(Problem, listed[:-1]), Problem(listed[-1], hint)])


class VerifyAtOnce(Filter):
    """Compares each file as it closes, with a manifest that was read before, and calls `found`, which may raise.

    A file that comes a second time is not passed on. If all the files of a task `can_be_kept`, it adds their paths to
    the news of its end. A file that comes in parts is compared by whichever reader closes the last of them. Of a sparse
    one, only the size is compared, since the source has checked its pages.
    """

    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        listing: Listing | None,
        parts: PartTally,
        found: Callable[[str], None],
        can_be_kept: Callable[[bytes], bool] | None,
    ) -> None:
        super().__init__(onward, context)
        self._listing = listing
        self._parts = parts
        self._found = found
        self._entry: Entry | None = None
        self._expected: ManifestFile | None = None
        self._checksum = Checksum()
        self._verified_files = 0
        self._can_be_kept = can_be_kept
        self._task_paths: list[bytes] | None = []

    def open(self, entry: Entry) -> None:
        path, self._expected = entry.manifest_path, None
        paths = self._task_paths
        if paths is not None and len(paths) < MAX_TASK_FILES and self._can_be_kept and self._can_be_kept(path):
            paths.append(path)
        else:
            self._task_paths = None
        if self._listing and is_listed(path):
            expected = self._listing.get(path)
            if expected and not entry.part and not self._listing.see(path):
                self._found(f"{shown(path)} is there twice")
                return
            if path not in EDITABLE or (expected and expected.size == entry.size):
                self._expected = expected
                if not expected:
                    self._found(f"{shown(path)} is not in the manifest")
        self._entry = entry
        self._checksum = new_checksum(self._expected.algorithm if self._expected and not entry.is_sparse else "none")
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._entry:
            write_summed(self.onward, pieces, self._checksum)

    def close(self) -> None:
        entry, self._entry = self._entry, None
        if not entry:
            return
        digest: bytes | None = self._checksum.digest()
        if entry.part:
            digest = self._join(entry, entry.part)
        if self._expected and digest is not None:
            if finding := _mismatch(self._expected, entry.size, self._expected.digest if entry.is_sparse else digest):
                self._found(finding)
            else:
                self._verified_files += 1
        self.onward.close()

    def tell(self, news: News) -> None:
        match news:
            case CutShort():
                # The reader has reported the damage, so a wrong checksum would only repeat it.
                self._expected = None
            case TaskEnded(key) if self._can_be_kept:
                news, self._task_paths = TaskEnded(key, self._task_paths), []
            case BackupPassed():
                self.context.post(Verified(self._verified_files))
        self.onward.tell(news)

    def _join(self, entry: Entry, part: range) -> bytes | None:
        """Add the part that has just passed to the others. If it was the last, return the file's checksum."""
        assert self._listing
        digest = self._checksum.digest()
        joined = self._parts.add(entry, digest and crc32c_share(digest, entry.size - part.stop))
        if joined is None:
            return None
        self._listing.see(entry.manifest_path)
        return joined[: len(digest)]


class VerifyAtEnd(Filter):
    """Checksums each file with `algorithm`, and compares when the manifest comes. Without one, it finds nothing.

    The differences go to `found`, which may raise, before the onward sink is finished. A file that comes twice raises
    at once, with `hint`, since no target could take it.
    """

    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        algorithm: Algorithm,
        found: Callable[[list[str]], None],
        hint: str,
        ignored: tuple[bytes, ...] = (),
    ) -> None:
        super().__init__(onward, context)
        self._algorithm = algorithm
        self._found = found
        self._hint = hint
        self._ignored = ignored
        self._seen = PathMap()
        """The size and the checksum of each file, packed together since there may be millions."""
        self._path = b""
        self._entry: Entry | None = None
        self._checksum = new_checksum(algorithm)
        self._manifest: ManifestDecoder | None = None
        self._is_large = self._has_compared = False
        self._verified = 0
        self._findings: list[str] = []

    def open(self, entry: Entry) -> None:
        if entry.archive == MANIFEST:
            self._manifest, self._is_large = ManifestDecoder(), False
        else:
            self._is_large = entry.size >= SMALL_FILE_BYTES
            self._path, self._entry = entry.manifest_path, entry
            if self._path in self._seen:
                raise DamageError(f"{shown(self._path)} came twice", self._hint)
            self._checksum = new_checksum(self._algorithm)
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._is_large:
            write_summed(self.onward, pieces, self._checksum)
            return
        if self._manifest:
            for piece in pieces:
                self._compare(self._manifest.feed(piece))
        else:
            self._checksum.update_all(pieces)
        self.onward.write(pieces)

    def close(self) -> None:
        if self._manifest:
            summary, self._manifest, self._has_compared = self._manifest.finish(), None, True
            self.onward.close()
            self.onward.tell(ManifestEnded(summary))
            return
        if self._entry and is_listed(self._path) and self._path not in self._ignored:
            self._entry.digest = self._checksum.digest()
            self._seen[self._path] = self._entry.size.to_bytes(_SIZE_BYTES) + self._entry.digest
        self.onward.close()

    def finish(self) -> None:
        if self._has_compared:
            self.context.post(Verified(self._verified))
            if findings := self._findings + [f"{shown(path)} is not in the manifest" for path in self._seen]:
                self._found(findings)
        self.onward.finish()

    def _compare(self, files: list[ManifestFile]) -> None:
        for file in files:
            if not is_listed(file.path) or file.path in self._ignored:
                continue
            seen = self._seen.remove(file.path)
            if seen is None:
                self._findings.append(f"{shown(file.path)} is in the manifest, but did not come")
                continue
            if file.algorithm not in (self._algorithm, "none"):
                raise UsageError(
                    f"the manifest has {file.algorithm} checksums, but {self._algorithm} ones were computed",
                    f'run again with source.manifest_checksums = "{file.algorithm}"',
                )
            size = int.from_bytes(seen[:_SIZE_BYTES])
            digest = seen[_SIZE_BYTES:] if file.digest else b""
            if finding := _mismatch(file, size, digest):
                self._findings.append(finding)
            else:
                self._verified += 1
