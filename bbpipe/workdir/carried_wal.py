"""The WAL that a restore finds in its target: it is moved out of the way first, and a part of it is copied back."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.layout import is_postgres_path
from bbpipe.pipeline.errors import failing_to
from bbpipe.pipeline.files import sync_path
from bbpipe.workdir.delta.own_wal import move_aside
from bbpipe.workdir.tree import sweep


@dataclass(kw_only=True)
class CarriedWal:
    folder: bytes
    """Where the target has its WAL, with no link in the path."""
    aside_name: bytes = b""
    """The subfolder that takes the WAL of an otherwise empty target. A delta has that in its journal instead."""
    replayed: list[bytes] = field(default_factory=list)
    """The files that the server is to find in pg_wal, by where they lie once they have been moved."""

    def make_way(self, make_directory: Callable[[bytes], None]) -> None:
        if self.aside_name:
            with failing_to("clear", self.folder):
                move_aside(self.folder, self.aside_name, make_directory)
                sweep({WAL: self.folder}, lambda path, entry: is_postgres_path(path))

    def copy_back(self, give_away: Callable[[bytes], None], mode: int) -> None:
        """The server overwrites and removes what it has in pg_wal, so it gets copies. They are durable on return."""
        for source in self.replayed:
            path = os.path.join(self.folder, os.path.basename(source))
            with suppress(FileNotFoundError):
                os.unlink(path)
            shutil.copyfile(source, path)
            os.chmod(path, mode)
            give_away(path)
            sync_path(path)
        if self.replayed:
            sync_path(self.folder)
