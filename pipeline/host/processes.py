"""Looks at a child process without reaping it."""

import os

from bbpipe.pipeline.host.attributes import read_text


def is_stopped(pid: int) -> bool:
    try:
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False


def queued_seconds(pid: int) -> float:
    """How long the process's main thread was ready to run but had no CPU, or 0 if the kernel does not count that."""
    fields = read_text(f"/proc/{pid}/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0
