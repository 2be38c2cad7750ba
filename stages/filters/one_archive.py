"""The filter that makes a backup fit for a single stream."""

import os
from typing import IO

from msgspec.structs import replace

from bbpipe.contracts.facts import BackupStarted
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import MAIN, MANIFEST, MANIFEST_NAME, STORED, WAL, Entry, archive_name
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.stages.deferred.described import store_record
from bbpipe.stages.deferred.spool import give_spooled, new_spool
from bbpipe.stages.deferred.wal_spool import WalSpool
from bbpipe.stages.filters.pack import resized


class OneArchive(Filter):
    """Puts all files into base.tar. pg_control and the manifest go last, and only if the backup is undamaged.

    Before them goes the WAL that was spooled meanwhile.
    """

    def __init__(self, onward: FileSink, context: Context, *, wal: WalSpool | None) -> None:
        super().__init__(onward, context)
        self._wal = wal
        self._held: list[tuple[Entry, IO[bytes]]] = []
        self._spool: IO[bytes] | None = None

    def add(self, entry: Entry) -> None:
        self.onward.add(self._moved(entry))

    def open(self, entry: Entry) -> None:
        if entry.archive == MANIFEST or entry.manifest_path == CONTROL_PATH:
            self._spool = new_spool()
            self._held.append((replace(entry, archive=MAIN), self._spool))
        else:
            self.onward.open(self._moved(entry))

    def write(self, pieces: list[memoryview]) -> None:
        if self._spool:
            self._spool.writelines(pieces)
        else:
            self.onward.write(pieces)

    def close(self) -> None:
        if not self._spool:
            self.onward.close()
        self._spool = None

    def finish(self) -> None:
        if self._wal:
            self._wal.give(self, self.context)
        if self.context.spoiled:
            self.context.warn("the archive lacks global/pg_control", "to finish it, add --allow-damaged-pages")
            self._held.clear()
        for entry, spool in self._held:
            if entry.path == MANIFEST_NAME:
                store_record(spool, {}, self.context)
            give_spooled(self.onward, resized(entry, spool.seek(0, os.SEEK_END)), spool)
        self.onward.finish()

    def _moved(self, entry: Entry) -> Entry:
        if entry.archive == MAIN or (entry.archive == STORED and entry.path.startswith(archive_name(MAIN))):
            return entry
        if entry.archive == WAL:
            return replace(entry, archive=MAIN, path=entry.manifest_path, header=b"")
        count = len(self.context.wait(BackupStarted).tablespaces) + 1
        raise RunError(
            f"can only write single tablespace to stdout, database has {count}", "back up to a folder or a remote store"
        )
