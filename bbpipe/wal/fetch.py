"""bbpipe-wal fetch: gives recovery a file, and reads ahead. It says "absent" only where the WAL really ends."""

import os
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from io import BufferedRandom

from bbpipe.config import Job
from bbpipe.pgformats.wal import parse_segment_name, segment_name
from bbpipe.pipeline._native import memory_file
from bbpipe.pipeline.errors import BbpipeError, RunError, os_failure
from bbpipe.pipeline.files import open_nameless, opened
from bbpipe.repository.stores.base import AbsentError
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.intake import parallel_segments
from bbpipe.repository.wal.names import HISTORY, SEGMENT, timeline_of
from bbpipe.wal.call import Call
from bbpipe.wal.data_directory import CallersDirectory, walk_file
from bbpipe.wal.forks import Forks, cut_at

FIRST_SEGMENTS_AHEAD = 4
GAP_PAUSES_SECONDS = (0.2, 0.8, 2.0)
"""Segments are pushed side by side, so a gap at the archive's end may be about to close."""


class Fetcher:
    def __init__(self, archive: WalArchive, job: Job, directory: CallersDirectory) -> None:
        self._archive = archive
        self._parallel = job.archive.parallel
        self._directory = directory
        self._pool: ThreadPoolExecutor | None = None
        self._ahead: dict[str, Future[BufferedRandom]] = {}
        """The reads of complete segments, which never change. One that found nothing is repeated at its call."""
        self._reach = FIRST_SEGMENTS_AHEAD
        """How many segments to read ahead after the next one that is found."""
        self._segment_bytes: int | None = None
        self._forks = Forks(archive, directory)

    def fetch(self, name: str, path: str, call: Call) -> bool:
        """Put the file at `path`, or return False if the archive has none to give."""
        folder = os.path.dirname(path)
        try:
            is_recovery = self._directory.is_recovery_asking(path)
            if is_recovery and SEGMENT.fullmatch(name):
                self._forks.note_asked(name)
            file = self._take_if_read_ahead(name) or self._if_stored(name, folder)
            if not SEGMENT.fullmatch(name):
                if not file:
                    self._warn_if_history_is_lost(name, call)
            elif file:
                self._work_ahead(name, os.fstat(file.fileno()).st_size, folder)
            else:
                self._reach = 1
                file = self._missing_segment(name, folder)
            if file:
                with file:
                    if is_recovery and SEGMENT.fullmatch(name):
                        self._withhold_past_fork(name, file, folder, call)
                    # By now, another recovery may be using that path.
                    if not call.is_abandoned:
                        _deliver(file, path)
        except OSError as error:
            raise os_failure("write", path, error) from None
        return file is not None

    def close(self) -> None:
        self._ahead.clear()
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _withhold_past_fork(self, name: str, file: BufferedRandom, folder: str, call: Call) -> None:
        size = os.fstat(file.fileno()).st_size
        if fork := self._forks.fork_in(name, size, folder):
            cut_at(file, fork.offset)
            call.say("notice", f"{name} is given only up to where timeline {fork.timeline} branches off")

    def _take_if_read_ahead(self, name: str) -> BufferedRandom | None:
        if future := self._ahead.pop(name, None):
            with suppress(BbpipeError, OSError):
                return future.result()
            # The files that were read ahead may be what has filled the disk.
            self._forget(list(self._ahead))
            self._reach = 1
        return None

    def _work_ahead(self, name: str, segment_bytes: int, folder: str) -> None:
        """Reach further with each segment that is there, so that a standby at the archive's end asks for few."""
        self._segment_bytes = segment_bytes
        most = parallel_segments(self._parallel, segment_bytes)
        self._pool = self._pool or ThreadPoolExecutor(most, "fetch")
        start = parse_segment_name(name, segment_bytes)
        names = [
            segment_name(start.timeline, start.lsn + step * segment_bytes, segment_bytes) for step in range(1, most + 1)
        ]
        self._forget([each for each in self._ahead if each not in names])
        for each in names[: self._reach]:
            if each not in self._ahead:
                self._ahead[each] = self._pool.submit(self._unpack, each, folder)
        self._reach = min(2 * self._reach, most)

    def _forget(self, names: list[str]) -> None:
        for name in names:
            self._ahead.pop(name).cancel()

    def _if_stored(self, name: str, folder: str) -> BufferedRandom | None:
        with suppress(AbsentError):
            return self._unpack(name, folder)
        return None

    def _unpack(self, name: str, folder: str) -> BufferedRandom:
        """Unpack an object into a nameless file in `folder` or, where the filesystem has no such files, into memory."""
        pieces = self._archive.content(name)
        # An absent or damaged object raises here, before a file is opened.
        first = next(pieces, b"")
        fd = open_nameless(os.fsencode(folder))
        file = open(memory_file() if fd is None else fd, "r+b")  # noqa: SIM115
        file.write(first)
        file.writelines(pieces)
        file.flush()
        return file

    def _index(self) -> Index:
        """List the archive anew. A mistyped place, or a volume that is not mounted, must not pass for the WAL's end."""
        index = Index(self._archive, self._segment_bytes)
        if not index.folder_names:
            raise RunError(
                f"{self._archive.place.location} holds no WAL of this cluster ({self._archive.system_id})",
                "check the place in restore_command, and that its volume is mounted",
            )
        return index

    def _warn_if_history_is_lost(self, name: str, call: Call) -> None:
        if timeline_of(name) in set(self._index().timelines) - {1} and HISTORY.fullmatch(name):
            text = f"the archive has WAL of timeline {timeline_of(name)}, but not {name}"
            call.say("warning", text, "recovery cannot follow that timeline; push that file from its server")

    def _missing_segment(self, name: str, folder: str) -> BufferedRandom | None:
        """Decide between "absent", the unfinished segment, and an error for a gap."""
        is_standby = self._directory.is_standby
        pauses = [] if is_standby else list(GAP_PAUSES_SECONDS)
        while True:
            index = self._index()
            is_gap = bool(index.segment_bytes) and index.goes_on_after(name)
            self._segment_bytes = index.segment_bytes or None
            stored = index.find(name) if is_gap or not is_standby else None
            if stored and stored.length is None:
                return self._unpack(name, folder)
            own = walk_file(folder, name, self._archive.system_id) if is_gap or stored else None
            if own and own.is_complete:
                # On "absent", recovery reads the copy in its own pg_wal.
                return None
            if not is_gap or self._directory.has_recovery_target():
                break
            if not pauses:
                raise RunError(
                    f"{self._archive.place.location} lacks {name}, but has later WAL, so ending here would lose that",
                    "push that segment from a server that has it, or restore with --target-latest to stop before it",
                )
            time.sleep(pauses.pop(0))

        def unless_own_is_longer(stored_name: str) -> BufferedRandom | None:
            if own and stored_name != name and own.records > self._archive.outline(stored_name).records:
                return None
            return self._unpack(stored_name, folder)

        return None if is_standby else self._archive.from_fullest(name, unless_own_is_longer)


def _deliver(file: BufferedRandom, path: str) -> None:
    """Give the file the name `path`. It needs no sync, since the server syncs a file that it keeps."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    try:
        with opened(os.fsencode(os.path.dirname(path))) as folder:
            os.link(f"/proc/self/fd/{file.fileno()}", os.path.basename(path), dst_dir_fd=folder)
    except OSError:
        # The file is in memory, or on another filesystem.
        file.seek(0)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as copy:
            shutil.copyfileobj(file, copy)
