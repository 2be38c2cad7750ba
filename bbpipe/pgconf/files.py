"""The two ways to read a copy's configuration files: from a directory, or from a backup as it streams past."""

import os
from collections import defaultdict

from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.layout import is_postgres_path
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.files import read_if_present
from bbpipe.pipeline.quantities import MIB

MAX_FILE_BYTES = 16 * MIB
MAX_HELD_BYTES = 16 * MIB
MAX_GUESSED_FILE_BYTES = MIB // 4
MAX_GUESSED_BYTES = 2 * MIB
"""Any file can be included, and may pass before the line that names it.

So small files that are not named *.conf are also held, on a guess, within these limits.
"""
_LOG_SUFFIXES = (b".log", b".csv", b".json", b".gz")


class DirectoryFiles:
    """Reads the files that a server started on this directory would read, including those outside it."""

    def __init__(self, path: bytes) -> None:
        self._path = path

    def read(self, path: bytes) -> bytes | None:
        path = os.path.join(self._path, path)
        try:
            if not os.path.isfile(path) or os.path.getsize(path) > MAX_FILE_BYTES:
                return None
            with open(path, "rb") as file:
                return file.read()
        except OSError:
            return None

    def system_id(self) -> int | None:
        """Read pg_control's first field. It never changes, so it does no harm if a server is writing the file."""
        return int.from_bytes(read_if_present(os.path.join(self._path, CONTROL_PATH), 0, 8) or b"", "little") or None

    def names_in(self, folder: bytes) -> list[bytes] | None:
        try:
            with os.scandir(os.path.join(self._path, folder)) as entries:
                return [entry.name for entry in entries if not entry.is_dir()]
        except OSError:
            return None


class HeldFiles:
    """The files of a backup that may be configuration, kept in memory as they pass."""

    def __init__(self) -> None:
        self._contents: dict[bytes, bytearray] = {}
        self._names: dict[bytes, list[bytes]] = defaultdict(list)
        self._held_bytes = 0

    def note(self, entry: Entry) -> bytearray | None:
        """Note a passing entry. If its content is to be held, return the buffer that the caller must fill."""
        path = entry.path
        if _is_postgres_entry(entry):
            return None
        if entry.kind is Kind.DIRECTORY:
            self._names.setdefault(path, [])
        if entry.kind is not Kind.FILE:
            return None
        folder, name = os.path.split(path)
        self._names[folder or b"."].append(name)
        if not self._has_room_for(entry):
            return None
        self._held_bytes += entry.size
        self._contents[path] = bytearray()
        return self._contents[path]

    def put(self, path: bytes, content: bytes) -> None:
        """Add a file that an earlier filter has held back, so that `note` has not seen it."""
        self._contents[path] = bytearray(content)

    def read(self, path: bytes) -> bytes | None:
        return bytes(self._contents[path]) if path in self._contents else None

    def names_in(self, folder: bytes) -> list[bytes] | None:
        return self._names.get(folder)

    def _has_room_for(self, entry: Entry) -> bool:
        limit_bytes = MAX_HELD_BYTES if entry.path.endswith(b".conf") else MAX_GUESSED_BYTES
        return self._held_bytes + entry.size <= limit_bytes and may_be_configuration(entry)


def may_be_configuration(entry: Entry) -> bool:
    """Whether `HeldFiles` needs to see this file or directory."""
    if _is_postgres_entry(entry):
        return False
    if entry.kind is Kind.DIRECTORY or entry.path.endswith(b".conf"):
        return True
    return entry.size <= MAX_GUESSED_FILE_BYTES and not entry.path.endswith(_LOG_SUFFIXES)


def _is_postgres_entry(entry: Entry) -> bool:
    # Nearly all files are in base/, and testing for that prefix is far quicker than `is_postgres_path`.
    return entry.archive != MAIN or entry.path.startswith(b"base/") or is_postgres_path(entry.path)
