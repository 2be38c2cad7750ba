"""What a fetch knows of a running standby from one call to the next, so that its promotion drops no WAL unseen.

A standby takes "absent" as "ask again later", until it is promoted. From then on the same answer ends its recovery.
"""

import ctypes
import os
import struct
import threading
from contextlib import suppress

from bbpipe.archiving.hook.backlog import LeftBacklog
from bbpipe.archiving.hook.data_directory import CallersDirectory
from bbpipe.pgformats.wal import segment_after
from bbpipe.pipeline.errors import BbpipeError, RunError
from bbpipe.repository.findings import Code
from bbpipe.repository.wal.names import SEGMENT
from bbpipe.repository.wal.pg_wal import walk_file

PROMOTE_NAME = "promote"
_IN_CREATE = 0x100
_EVENT = struct.Struct("iIII")


class UnservedError(RunError):
    """The archive is known to have WAL that the caller lacks, but cannot give it."""

    def __init__(self, code: Code, message: str, hint: str | None) -> None:
        super().__init__(message, hint)
        self.code = code


def code_of(error: BbpipeError) -> Code:
    return error.code if isinstance(error, UnservedError) else Code.UNREACHABLE


class Standby:
    def __init__(self, directory: CallersDirectory, postmaster: bytes | None) -> None:
        self.directory = directory
        self.postmaster = postmaster
        self.has_waited = False
        """Whether its promotion has gone on without the archive, after waiting for that."""
        self._signal_path = os.path.join(directory.path, PROMOTE_NAME)
        # A standby that is waiting for its primary removes the signal file before it asks the archive again.
        self._watch_fd = _watch_for_new_files(directory.path) if postmaster else None
        self._lock = threading.Lock()
        self._was_signalled = False
        self._last_served = ""
        self._owed = ""
        """The segment of which the archive has more than the server is known to have replayed."""
        self._owed_code = Code.WAL_GAP
        self._owed_was_served = False
        self._has_asked_since_promotion = False
        self._backlog = LeftBacklog(directory, lambda: self.is_promoting)
        if postmaster:
            self._backlog.start()

    @property
    def is_promoting(self) -> bool:
        with self._lock, suppress(BlockingIOError):
            while self._watch_fd is not None:
                self._was_signalled |= PROMOTE_NAME.encode() in _names_in(os.read(self._watch_fd, 1 << 16))
        return self._was_signalled or os.path.exists(self._signal_path)

    @property
    def is_spent(self) -> bool:
        # This also keeps the kernel's queue of events short.
        is_over = self.is_promoting and not self.directory.is_standby
        return is_over or self.postmaster is None or self.directory.postmaster() != self.postmaster

    def close(self) -> None:
        self._backlog.close()
        with self._lock:
            if self._watch_fd is not None:
                os.close(self._watch_fd)
                self._watch_fd = None

    def note_asked(self, name: str) -> None:
        """Raise if the signal came just after the last answer, and recovery has ended without asking again.

        Once it has ended, the server reads its last record once more, and then asks for history files.
        """
        if SEGMENT.fullmatch(name):
            self._has_asked_since_promotion = self.is_promoting and not os.path.exists(self._signal_path)
            if self._owed_was_served or name >= self._owed:
                self._owed, self._owed_was_served = "", False
        elif self._owed and self._has_asked_since_promotion:
            raise UnservedError(
                self._owed_code,
                f"the standby has ended its recovery without all that the archive has of {self._owed}",
                "start it, and promote it again",
            )

    def note_served(self, name: str) -> None:
        self.has_waited = False
        if SEGMENT.fullmatch(name):
            self._last_served = name

    def note_unfinished(self, name: str, *, is_served: bool) -> None:
        self._owed, self._owed_code, self._owed_was_served = name, Code.WAL_GAP, is_served

    def may_drop_wal(self, error: BbpipeError, name: str, folder: str) -> bool:
        """Whether a promotion after this trouble may leave out WAL that the archive has."""
        if not SEGMENT.fullmatch(name):
            return isinstance(error, UnservedError)
        # A failover must not wait for the store. What a primary has archived, it has nearly always sent as well.
        if not isinstance(error, UnservedError) and self._has_streamed_up_to(name, folder):
            return False
        self._owed, self._owed_code, self._owed_was_served = name, code_of(error), False
        return True

    def _has_streamed_up_to(self, name: str, folder: str) -> bool:
        """Whether the end of its WAL has come from a primary, and not from the archive."""
        control = self.directory.control()
        if not (control and all(self.directory.settings("primary_conninfo"))):
            return False
        if walk_file(folder, name, control.system_id):
            return name != self._last_served
        before = segment_after(name, control.wal_segment_bytes, -1)
        with suppress(FileNotFoundError):
            started_seconds = int((self.postmaster or b"0 0").split()[1])
            return before != self._last_served and os.stat(os.path.join(folder, before)).st_mtime >= started_seconds
        return False


def _watch_for_new_files(path: str) -> int | None:
    """An inotify descriptor, unless the user has no more of them."""
    libc = ctypes.CDLL(None)
    fd: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if fd >= 0 and libc.inotify_add_watch(fd, os.fsencode(path), _IN_CREATE) < 0:
        os.close(fd)
        return None
    return fd if fd >= 0 else None


def _names_in(events: bytes) -> list[bytes]:
    names, position = [], 0
    while position < len(events):
        start = position + _EVENT.size
        position = start + _EVENT.unpack_from(events, position)[3]
        names.append(events[start:position].rstrip(b"\0"))
    return names
