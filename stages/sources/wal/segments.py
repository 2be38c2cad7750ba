"""Turns a WAL stream into files."""

from bbpipe.contracts.directives import Milestone
from bbpipe.contracts.facts import ClusterInfo
from bbpipe.contracts.sink import FileSink, put_file, write_zeros
from bbpipe.pgformats.archives import WAL, Entry
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.wal import WalData, done_marker, history_name, segment_name
from bbpipe.stages.sources.wal.stream import Timeline


class Segments:
    """Cuts the stream into files. A segment that was not received whole is filled up with zeros.

    After each whole segment comes a milestone, whose token is the LSN at which the segment ends.
    """

    def __init__(self, sink: FileSink, cluster: ClusterInfo, stage_name: str) -> None:
        self._stage_name = stage_name
        self._sink = sink
        self._cluster = cluster
        self._timeline = 0
        self._name = ""
        self._missing_bytes = 0

    def take(self, item: Timeline | WalData) -> None:
        if isinstance(item, WalData):
            self._write(item.lsn, item.data)
            return
        self.fill_up()
        self._timeline = item.number
        if item.history is not None:
            name = history_name(item.number)
            put_file(self._sink, WAL, name.encode(), item.history, self._cluster.file_mode)
            self._mark_done(name)

    def _write(self, lsn: int, data: memoryview) -> None:
        segment_bytes = self._cluster.wal_segment_bytes
        while data:
            if not self._missing_bytes:
                self._name = segment_name(self._timeline, lsn, segment_bytes)
                self._sink.open(Entry(WAL, Kind.FILE, self._name.encode(), segment_bytes, self._cluster.file_mode))
                self._missing_bytes = segment_bytes
            piece, data = data[: self._missing_bytes], data[self._missing_bytes :]
            self._sink.write([piece])
            self._missing_bytes -= len(piece)
            lsn += len(piece)
            if not self._missing_bytes:
                self._sink.close()
                self._mark_done(self._name)
                self._sink.milestone(Milestone(self._stage_name, lsn))

    def fill_up(self) -> None:
        if self._missing_bytes:
            write_zeros(self._sink, self._missing_bytes)
            self._sink.close()
            self._missing_bytes = 0

    def _mark_done(self, name: str) -> None:
        put_file(self._sink, WAL, done_marker(name).encode(), b"", self._cluster.file_mode)
