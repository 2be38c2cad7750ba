"""Reads the configuration in a stored backup, and as little else of it as can be."""

import os
from contextlib import suppress

from bbpipe.pgconf.files import MAX_FILE_BYTES, DirectoryFiles
from bbpipe.pgformats.archives import MAIN
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.folders import MAY_BE_EMPTY
from bbpipe.pgformats.settings import Configuration, read_inherited
from bbpipe.pipeline.caching import cached
from bbpipe.pipeline.errors import DamageError
from bbpipe.repository.backup import Backup
from bbpipe.repository.files.base import BackupFiles


def stored_configuration(stored: Backup) -> Configuration | None:
    """None if the backup is too damaged for that."""
    if stored.is_plain:
        home = os.fsencode(stored.store.location)
        configuration = read_inherited(DirectoryFiles(home), home)
        # Where a tool has dropped the empty folders, an included one that is absent was empty too.
        if not all(os.path.lexists(os.path.join(home, name)) for name in MAY_BE_EMPTY):
            configuration.unread = [each for each in configuration.unread if not each.is_folder]
        return configuration
    with suppress(FormatError, DamageError):
        if MAIN in stored.decrypted.archives:
            with stored.looking() as files:
                return read_inherited(_ArchivedConfiguration(files))
    return None


class _ArchivedConfiguration:
    def __init__(self, files: BackupFiles) -> None:
        self._files = files

    def read(self, path: bytes) -> bytes | None:
        if os.path.isabs(path):
            return DirectoryFiles(b"/").read(path)
        # Without a map, only a pass over the archive would show that a file is absent.
        if not self._files.has_map() and path not in self._paths:
            return None
        file = self._files.find(path)
        return self._files.read(file, 0, file.size) if file and file.size <= MAX_FILE_BYTES else None

    def names_in(self, folder: bytes) -> list[bytes] | None:
        """A manifest does not list folders, so any that lies inside counts as present."""
        if os.path.isabs(folder):
            return DirectoryFiles(b"/").names_in(folder)
        return [os.path.basename(path) for path in self._paths if (os.path.dirname(path) or b".") == folder]

    @cached
    def _paths(self) -> set[bytes]:
        paths = self._files.listing() or self._files.paths()
        return {path for path in paths if not path.startswith((b"base/", b"pg_tblspc/"))}
