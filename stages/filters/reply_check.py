"""The filter that holds the manifest of a BASE_BACKUP against the rest of the server's reply."""

from bbpipe.contracts.facts import BackupEnded, BackupStarted
from bbpipe.contracts.news import ManifestEnded, NeededWal, News
from bbpipe.contracts.sink import Filter
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.manifest import ManifestSummary
from bbpipe.pipeline.errors import DamageError

IN_FLIGHT_HINT = "the data changed on its way; suspect the network, a proxy or memory, and run again"


class RequireManifest(Filter):
    """Requires a manifest with the same start and end as the reply. It comes after `VerifyAtEnd`.

    The reply's start and end decide which WAL is streamed, and unlike the manifest they have no checksum.
    """

    _summary: ManifestSummary | None = None

    def tell(self, news: News) -> None:
        if isinstance(news, ManifestEnded):
            self._summary = news.summary
            self.onward.tell(NeededWal(news.summary.wal_ranges))
        self.onward.tell(news)

    def finish(self) -> None:
        if self._summary is None:
            raise FormatError("no manifest came")
        started, ended = self.context.wait(BackupStarted), self.context.wait(BackupEnded)
        start, end = WalPoint(started.timeline, started.lsn), WalPoint(ended.timeline, ended.lsn)
        if (start, end) != (self._summary.start, self._summary.end):
            raise DamageError("the server's reply and its manifest name different WAL", IN_FLIGHT_HINT)
        self.onward.finish()
