"""Makes written files durable in rounds, while the transfer goes on."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from bbpipe.contracts.directives import Directive, Directory, Extent, Milestone, Removal, Roots
from bbpipe.contracts.facts import Delivered, Durable
from bbpipe.pipeline._native import syncfs
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import failing_to, os_failure
from bbpipe.pipeline.files import opened
from bbpipe.pipeline.host.attributes import kernel_version
from bbpipe.pipeline.host.filesystem import filesystem_type
from bbpipe.pipeline.messages import IoMode
from bbpipe.pipeline.quantities import MIB
from bbpipe.stages.targets.finish.pace import SyncPace

SyncMethod = Literal["auto", "fsync", "syncfs", "off"]

ROUND_BYTES = 64 * MIB
"""A round starts early once this many written bytes wait in the page cache."""
MAX_CACHED_BYTES = 256 * MIB
"""The writers are held up while this many bytes wait in the page cache, beside those of the round under way."""
MAX_WAITING_FILES = 100_000
FEW_FILES = 64
"""Up to this many files are synced one by one, which unlike syncfs leaves other programs' dirty pages alone."""
_SYNCFS_REPORTS_ERRORS = (5, 8)
"""The first version of Linux whose syncfs reports a failed write."""
_PATIENT_FILESYSTEMS = ("ext4", "xfs", "btrfs", "f2fs", "tmpfs")
"""On these, syncfs waits for the disk."""


@dataclass
class _Batch:
    """What one round has to sync. A file or directory is given as its root and its path."""

    files: set[tuple[int, bytes]] = field(default_factory=set)
    new_files: set[tuple[int, bytes]] = field(default_factory=set)
    """The files that were begun in this round, and whose names must therefore be synced too."""
    large_files: set[tuple[int, bytes]] = field(default_factory=set)
    """The files to drop from the page cache after the round, if writes are buffered."""
    new_directories: set[tuple[int, bytes]] = field(default_factory=set)
    emptied_directories: set[tuple[int, bytes]] = field(default_factory=set)
    """The directories from which something was removed. They may have been removed themselves since."""
    milestones: list[Milestone] = field(default_factory=list)
    cached_bytes: int = 0
    direct_bytes: int = 0


class Syncer:
    def __init__(
        self, roots: Roots, method: SyncMethod, written: Callable[[], list[Directive]], context: Context
    ) -> None:
        """`written` gives the directives of what was written since its last call. One thread calls it at a time."""
        self._written = written
        self._roots = roots
        self._method = method
        self._context = context
        # syncfs reports the errors that came after its descriptor was opened.
        places = {os.stat(path).st_dev: path for path in (*roots.paths.values(), *roots.mount_points)}
        self._filesystems = {path: os.open(path, os.O_RDONLY | os.O_DIRECTORY) for path in places.values()}
        trusts_syncfs = kernel_version() >= _SYNCFS_REPORTS_ERRORS and all(
            filesystem_type(path) in _PATIENT_FILESYSTEMS for path in self._filesystems
        )
        self._most_named_files: float = math.inf
        """A round with more files and directories syncs whole filesystems, and so needs no further names."""
        if method in ("syncfs", "off") or (method == "auto" and trusts_syncfs):
            self._most_named_files = FEW_FILES if method == "auto" else 0
        self._batch = _Batch()
        self._changed = threading.Condition()
        self._buffered = self._ending = False
        self._join = context.spawn(self._run_rounds, "sync")

    def collect(self) -> None:
        """Add what has been written to the next round, and start that early if there is cause."""
        with self._changed:
            while self._is_full():
                with self._context.timed(self._context.blocked):
                    self._changed.wait(TICK_SECONDS)
            self._add(self._written())
            if self._is_due():
                self._changed.notify_all()

    def finish(self) -> None:
        """Return when all that was collected is durable."""
        with self._changed:
            self._ending = True
            self._changed.notify_all()
        self._join()

    def sync(self, paths: Iterable[bytes]) -> None:
        """Sync these files or directories now."""
        if self._method != "off":
            for path in paths:
                _with_file(path, os.fsync)

    def sync_trees(self, entries: Iterable[os.DirEntry[bytes]]) -> None:
        """Sync the roots, and `entries`, which is all that lies below them, whoever has written it."""
        by_syncfs = set()
        if self._most_named_files < math.inf:
            self._sync_filesystems()
            by_syncfs = {os.fstat(fd).st_dev for fd in self._filesystems.values()}
        for entry in entries:
            self._context.check()
            has_content = entry.is_dir(follow_symlinks=False) or entry.is_file(follow_symlinks=False)
            # A file that this user may not read is none of the server's.
            if has_content and entry.stat().st_dev not in by_syncfs and os.access(entry.path, os.R_OK):
                self.sync([entry.path])
        self.sync(self._roots.paths.values())

    def _add(self, directives: list[Directive]) -> None:
        if directives and not self._buffered:
            self._buffered = any(mode.writes and not mode.direct for mode in self._context.all(IoMode))
        batch = self._batch
        for directive in directives:
            if type(directive) is Extent:
                key = directive.root, directive.path
                if len(batch.files) <= self._most_named_files:
                    batch.files.add(key)
                    if directive.opens:
                        batch.new_files.add(key)
                if directive.is_small:
                    batch.cached_bytes += directive.length
                elif self._buffered:
                    batch.large_files.add(key)
                    batch.cached_bytes += directive.length
                else:
                    batch.direct_bytes += directive.length
                    if directive.opens:
                        batch.large_files.add(key)
            elif isinstance(directive, Milestone):
                batch.milestones.append(directive)
            elif isinstance(directive, Directory):
                batch.new_directories.add((directive.root, directive.path))
            elif isinstance(directive, Removal):
                batch.emptied_directories.add((directive.root, os.path.dirname(directive.path)))

    def _is_full(self) -> bool:
        return self._batch.cached_bytes > MAX_CACHED_BYTES or len(self._batch.files) > MAX_WAITING_FILES

    def _is_due(self) -> bool:
        return self._ending or bool(self._batch.milestones) or self._batch.cached_bytes > ROUND_BYTES

    def _run_rounds(self) -> None:
        ending, pace = False, SyncPace()
        while not ending:
            paused_at = time.monotonic()
            with self._changed:
                self._changed.wait_for(self._is_due, pace.pause_seconds)
                self._add(self._written())
                batch, self._batch, ending = self._batch, _Batch(), self._ending
                self._changed.notify_all()
            self._context.check()
            began_at = time.monotonic()
            if self._method != "off":
                self._sync_batch(batch)
            pace.record(batch.direct_bytes, began_at - paused_at, time.monotonic() - began_at)
            if self._buffered:
                for path in self._paths(batch.large_files):
                    _with_file(path, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))
            for stage, token in {milestone.stage: milestone.token for milestone in batch.milestones}.items():
                self._context.post(Delivered(stage, token) if self._method == "off" else Durable(stage, token))

    def _sync_batch(self, batch: _Batch) -> None:
        count = len(batch.files) + len(batch.new_directories) + len(batch.emptied_directories)
        if count > self._most_named_files:
            self._sync_filesystems()
            return
        directories = set(batch.new_directories)
        for root, path in (*batch.new_files, *batch.new_directories):
            parent = path
            while parent:
                parent = parent.rpartition(b"/")[0]
                if (root, parent) in directories:
                    break
                directories.add((root, parent))
        for path in self._paths([*batch.files, *directories]):
            self._context.check()
            _with_file(path, os.fsync)
        for path in self._paths(batch.emptied_directories - directories):
            _with_file(path, os.fsync, may_be_gone=True)

    def _sync_filesystems(self) -> None:
        for path, fd in self._filesystems.items():
            with failing_to("sync the filesystem of", path):
                syncfs(fd)

    def _paths(self, keys: Iterable[tuple[int, bytes]]) -> list[bytes]:
        return [os.path.join(self._roots.paths[root], path) for root, path in keys]


def _with_file(path: bytes, action: Callable[[int], None], *, may_be_gone: bool = False) -> None:
    try:
        with opened(path) as fd:
            action(fd)
    except OSError as error:
        if not (may_be_gone and isinstance(error, FileNotFoundError)):
            raise os_failure("sync", path, error) from None
