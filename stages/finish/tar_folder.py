"""The tar target in a local folder."""

import os
from dataclasses import dataclass, replace

from pipeline.context import Context
from pipeline.errors import RunError
from stages.facts import BackupStarted
from stages.files.records import Roots
from stages.files.sink import MAIN, MANIFEST_NAME, UNFINISHED, Entry, Filter
from stages.finish.layout import Layout, unfit_directory, warn_of_space


class Unfinished(Filter):
    """Gives each file the name that it has until the commit."""

    def open(self, entry: Entry) -> None:
        self.onward.open(replace(entry, path=entry.path + UNFINISHED))


@dataclass(kw_only=True)
class TarFolderLayout(Layout):
    size_is_known: bool
    """It is not for a compressed or incremental backup."""

    def check(self, context: Context) -> None:
        RunError.raise_for(unfit_directory(self.path))

    def make_roots(self, context: Context) -> Roots:
        started = context.wait(BackupStarted)
        self.make_directory(self.path, started.directory_mode)
        if self.size_is_known:
            warn_of_space({self.path: started.total_bytes}, "free some space, or set target.compression", context)
        return Roots({MAIN: self.path}, started.directory_mode, self.owner)

    def renames(self, roots: Roots) -> list[bytes]:
        names = [name.removesuffix(UNFINISHED) for name in os.listdir(self.path) if name.endswith(UNFINISHED)]
        names.sort(key=lambda name: (name == MANIFEST_NAME, name.startswith(b"base.")))
        return [os.path.join(self.path, name) for name in names]
