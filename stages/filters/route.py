"""The filters that give a backup's entries their places and provisional names in a local target."""

import re

from msgspec.structs import replace

from bbpipe.contracts.facts import BackupStarted
from bbpipe.contracts.sink import Filter
from bbpipe.pgformats.archives import MAIN, MANIFEST, WAL, Entry
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.errors import DamageError
from bbpipe.repository.names import UNFINISHED

_TABLESPACE_LINK = re.compile(rb"pg_tblspc/(\d+)")


def linked_tablespace(link: Entry) -> int | None:
    """The OID of the tablespace whose link this is, going by its name."""
    match = _TABLESPACE_LINK.fullmatch(link.path) if link.archive == MAIN else None
    return int(match[1]) if match else None


def stray_link_finding(link: Entry) -> str:
    return f"the backup holds the link {shown(link.manifest_path)}, which is not that of a tablespace"


class RouteToRoots(Filter):
    """Gives each entry its root, and the name that it has until the commit. It checks links, but passes on none."""

    def add(self, entry: Entry) -> None:
        if entry.archive == MAIN and entry.path == b"pg_wal":
            return
        if entry.kind is Kind.DIRECTORY:
            self.onward.add(self._routed(entry))
            return
        if linked_tablespace(entry) not in [space.oid for space in self.context.wait(BackupStarted).tablespaces]:
            raise DamageError(
                stray_link_finding(entry),
                "PostgreSQL puts no such link in a backup; find out where this one came from",
            )

    def open(self, entry: Entry) -> None:
        self.onward.open(self._routed(entry))

    def remove(self, entry: Entry) -> None:
        self.onward.remove(self._routed(entry))

    def cut(self, entry: Entry) -> None:
        self.onward.cut(self._routed(entry))

    def _routed(self, entry: Entry) -> Entry:
        if entry.archive == MANIFEST or (entry.archive == MAIN and entry.path == CONTROL_PATH):
            return replace(entry, archive=MAIN, path=entry.path + UNFINISHED)
        if entry.archive == MAIN and entry.path.startswith(b"pg_wal/"):
            return replace(entry, archive=WAL, path=entry.path.removeprefix(b"pg_wal/"))
        return entry


class Unfinished(Filter):
    """Gives each file of a tar folder the name that it has until the commit."""

    def open(self, entry: Entry) -> None:
        self.onward.open(replace(entry, path=entry.path + UNFINISHED))
