"""The journal's file in a target directory, and the lock that keeps a second run out."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from bbpipe.pgformats.errors import FormatError
from bbpipe.pipeline.errors import RunError, failing_to, os_failure
from bbpipe.pipeline.files import exists, lock_directory, opened, sync_path
from bbpipe.repository.names import JOURNAL_NAME, UNFINISHED
from bbpipe.workdir.journal_format import HEADER, KNOWN_HEADERS, MAGIC, JournalItem, State, decode, encode


class Journal:
    """Any process of the run may append. Each call is one write, so their items do not mix."""

    def __init__(self, directory: bytes) -> None:
        self.directory = directory
        self.path = os.path.join(directory, JOURNAL_NAME)
        self._lock: int | None = None

    def exists(self) -> bool:
        return exists(self.path)

    def lock(self) -> None:
        """Lock the directory until this process, and those that it forks from now on, are gone."""
        if self._lock is None:
            self._lock = lock_directory(self.directory)

    def read(self, on_damage: Callable[[str], None] = lambda cause: None) -> State:
        """The state that the journal holds. Damage may hide that a file was dropped, so then none counts as kept."""
        with open(self.path, "rb") as file:
            data = file.read()
        if data.startswith(MAGIC) and len(data) > len(HEADER) and not data.startswith(KNOWN_HEADERS):
            raise RunError(f"{os.fsdecode(self.path)} is from another release of bbpipe", "continue with that release")
        state = State()
        try:
            for item in decode(data):
                state.apply(item)
        except FormatError as error:
            state.forget_files()
            on_damage(f"the journal is damaged ({error})")
        return state

    def write(self, state: State, give_away: Callable[[bytes], None] = lambda path: None) -> None:
        """Replace the journal in one step. The first is made in place, so even an empty one marks the directory."""
        draft = self.path + UNFINISHED if self.exists() else self.path
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
                file.write(HEADER)
                file.writelines(map(encode, state.items()))
                file.flush()
                os.fsync(file.fileno())
            give_away(draft)
            os.rename(draft, self.path)
            sync_path(self.directory)
        except OSError as error:
            raise os_failure("write", self.path, error) from None

    def append(self, items: Iterable[JournalItem], *, sync: bool = True) -> None:
        data = b"".join(map(encode, items))
        with failing_to("write", self.path), opened(self.path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW) as fd:
            while data:
                data = data[os.write(fd, data) :]
            if sync:
                os.fdatasync(fd)

    def remove(self) -> None:
        for path in (self.path + UNFINISHED, self.path):
            with suppress(FileNotFoundError):
                os.unlink(path)
