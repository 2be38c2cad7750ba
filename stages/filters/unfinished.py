"""The filter that keeps a tar folder's files under provisional names."""

from msgspec.structs import replace

from bbpipe.contracts.sink import Filter
from bbpipe.pgformats.archives import Entry
from bbpipe.repository.names import UNFINISHED


class Unfinished(Filter):
    """Gives each file the name that it has until the commit."""

    def open(self, entry: Entry) -> None:
        self.onward.open(replace(entry, path=entry.path + UNFINISHED))
