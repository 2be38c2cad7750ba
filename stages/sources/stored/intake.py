"""Takes in the stored bytes of a backup, from wherever they are read: counts them, paces them, and unpacks them."""

from collections.abc import Callable, Iterable

from bbpipe.contracts.news import CutShort
from bbpipe.contracts.sink import FileSink, write_zeros
from bbpipe.formats.frames import Compression
from bbpipe.formats.unpack import Unpacker
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.throttle import Throttle


class Intake:
    def __init__(self, throttle: Throttle, context: Context) -> None:
        self.context = context
        self._throttle = throttle

    def count(self, chunk: memoryview) -> memoryview:
        """Account for bytes that have just been read, and wait if they came faster than the job allows."""
        self.count_bytes(len(chunk))
        return chunk

    def count_bytes(self, count: int) -> None:
        self.context.meter.add_bytes(count)
        self.context.meter.add_source_bytes(count)
        self._throttle.pace(count, self.context)

    def unpack(
        self,
        chunks: Iterable[memoryview],
        sink: FileSink,
        found: Callable[[str], None],
        *,
        archive: int,
        compression: Compression | None,
        is_span: bool = False,
        needs_map: bool = False,
    ) -> None:
        """Give the sink the members of a tar archive, or of a span of one. `found` hears of damage, and may raise.

        After damage that cannot be read past, the rest of the chunks is left untaken. Inside a map that is a member,
        such damage counts only with `needs_map`.
        """
        members, count = _Members(sink), self.context.meter.add_payload_bytes
        unpacker = Unpacker(
            archive, compression, members, count, span=is_span, on_damage=lambda error: found(str(error))
        )
        try:
            for chunk in chunks:
                unpacker.feed([chunk])
            unpacker.finish()
        except FormatError as error:
            if unpacker.is_in_map and not needs_map:
                # No file is lost with it, and this is where a reader stops if it knows the map to be damaged.
                return
            if not members.entry:
                found(str(error))
                return
            path = shown(members.entry.manifest_path)
            found(f"{error}, in {path}, which lacks its last {members.missing_bytes} bytes")
            sink.tell(CutShort())
            write_zeros(sink, members.missing_bytes)
            sink.close()


class _Members:
    """Passes an archive's members on, and knows how much is missing of the one that is open."""

    def __init__(self, sink: FileSink) -> None:
        self._sink = sink
        self.entry: Entry | None = None
        self.missing_bytes = 0

    def add(self, entry: Entry) -> None:
        self._sink.add(entry)

    def open(self, entry: Entry) -> None:
        self._sink.open(entry)
        self.entry, self.missing_bytes = entry, entry.size

    def write(self, pieces: list[memoryview]) -> None:
        self.missing_bytes -= sum(map(len, pieces))
        self._sink.write(pieces)

    def close(self) -> None:
        self.entry = None
        self._sink.close()
