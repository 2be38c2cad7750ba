"""The C extension. Failed system calls raise OSError, and calls that may wait release the GIL."""

from typing import final

def fallocate(fd: int, offset: int, length: int, /) -> None: ...
def syncfs(fd: int, /) -> None: ...
def set_parent_death_signal(number: int, /) -> None: ...

@final
class Uring:
    def __new__(cls, depth: int, /) -> Uring: ...
    def queue(self, is_write: bool, fd: int, view: memoryview, offset: int, token: int, /) -> None:
        """Queue one transfer. The caller keeps `view` alive and `fd` open until its token is reaped."""

    def reap(self, timeout_ms: int, /) -> list[tuple[int, int]]:
        """Submit what is queued, wait for a completion, and give (token, bytes or -errno) for each."""
