"""Keeps a backup's WAL on this host until a single archive has room for it, so that the server need not."""

import msgspec

from bbpipe.contracts.sink import Discard, FileSink
from bbpipe.pgformats.archives import WAL, Entry
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Fact
from bbpipe.stages.deferred.frame_spool import FrameSpool


class WalSpooled(Fact, frozen=True):
    """All of the backup's WAL is in the spool, and has been checked."""


class WalSpool(FrameSpool):
    """Each file is a frame with its name, size and mode, and then those with its bytes."""

    def __init__(self, *, encrypts: bool) -> None:
        needed_room = "all the WAL that the server writes during the backup"
        super().__init__("the backup's WAL", needed_room, encrypts=encrypts)

    def give(self, sink: FileSink, context: Context) -> None:
        """Wait until all the files are in the spool, and give them to the sink."""
        context.wait(WalSpooled)
        frames = self.frames()
        for header in frames:
            path, size, mode = msgspec.msgpack.decode(header, type=tuple[bytes, int, int])
            sink.open(Entry(WAL, Kind.FILE, path, size, mode))
            while size:
                frame = next(frames)
                sink.write([frame])
                size -= len(frame)
            sink.close()


class SpoolSink(Discard):
    """Puts files of WAL into the spool. It answers a milestone at once, since nothing of a failed run is kept."""

    def __init__(self, spool: WalSpool, context: Context) -> None:
        super().__init__(context)
        self._spool = spool

    def open(self, entry: Entry) -> None:
        self._spool.append(msgspec.msgpack.encode((entry.path, entry.size, entry.mode)))

    def write(self, pieces: list[memoryview]) -> None:
        for piece in filter(None, pieces):
            self._spool.append(piece)

    def finish(self) -> None:
        self._context.post(WalSpooled())
