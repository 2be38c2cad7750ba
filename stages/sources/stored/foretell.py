"""The filter that guesses which members of an archive come next, so that a delta can read ahead in its directory."""

from itertools import islice

from bbpipe.contracts.news import Upcoming
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import Entry
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.listing import Listing

MOST_FILES, ENOUGH_BYTES = 256, 16 * MIB


class Foretell(Filter):
    """Foretells the files that follow in the manifest, since an archive nearly always has the manifest's order."""

    def __init__(self, onward: FileSink, context: Context, *, listing: Listing) -> None:
        super().__init__(onward, context)
        self._listing = listing
        self._told: set[bytes] = set()

    def open(self, entry: Entry) -> None:
        if (path := entry.manifest_path) not in self._told and path in self._listing:
            pieces, total_bytes = [], 0
            for name, size in islice(self._listing.sizes(path), MOST_FILES):
                pieces.append(Piece(name, 0, size))
                total_bytes += size
                if total_bytes >= ENOUGH_BYTES:
                    break
            self._told = {piece.name for piece in pieces}
            self.onward.tell(Upcoming(pieces))
        self.onward.open(entry)
