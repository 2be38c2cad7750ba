"""The processes that a history has started, those that have left their parents included."""

import ctypes
import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path

from harness.command import process_tree
from harness.trees import is_running

PR_SET_CHILD_SUBREAPER = 36


class Offspring:
    """Until `cleanup` ends, this process inherits the orphans of its descendants, such as bbpipe-wal's workers."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._elders = set(process_tree(os.getpid()))
        _inherit_orphans(True)
        cleanup.callback(_inherit_orphans, False)
        cleanup.callback(self._end_all)

    def titles(self) -> dict[int, str]:
        """What `ps` shows for each one that runs."""
        titles = {}
        for pid in filter(is_running, self._pids()):
            with suppress(OSError):
                titles[pid] = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ").strip()
        return titles

    def _pids(self) -> list[int]:
        return [pid for pid in process_tree(os.getpid()) if pid not in self._elders]

    def _end_all(self) -> None:
        """Waiting for a process also adds its CPU time to that of the history."""
        for pid in self._pids():
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _inherit_orphans(is_wanted: bool) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(is_wanted), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
