"""The filter that packs files into tar archives, which it gives onward as files of unknown size."""

import os
import time

from msgspec.structs import replace

from bbpipe.contracts.directives import RangeEnds, Turn, TurnEnds
from bbpipe.contracts.facts import BackupStarted
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.formats.frames import SPAN_BYTES
from bbpipe.pgformats.archives import MAIN, MANIFEST, STORED, UNKNOWN_SIZE, Entry, archive_name
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.label import LABEL_PATH
from bbpipe.pgformats.tar import BLOCK_BYTES, TERMINATOR, Kind, make_header, padding_bytes, resized_header
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.stages.deferred.range_log import RangeLog

_PADDING = memoryview(TERMINATOR)


class Pack(Filter):
    """Gives each file a tar header and padding, and writes it into the archive that its entry names.

    With `spans`, a `Compress` stage follows, which gives each archive its terminator. The archive is then closed and
    reopened now and then, before a header, so that a reader can start there. It is also closed at the end of each turn.

    Without `spans`, the tar is stored as it is, so the stored size of each range is known here, and goes to `ranges`.
    """

    def __init__(self, onward: FileSink, context: Context, *, spans: bool, ranges: RangeLog | None = None) -> None:
        super().__init__(onward, context)
        self._spans = spans
        self._archive: int | None = None
        self._span_bytes = self._mode = 0
        self._member: Entry | None = None
        self._ranges = ranges
        self._framing_bytes = 0
        """The headers and the padding in the present range."""

    def add(self, entry: Entry) -> None:
        self._put_header(entry)

    def open(self, entry: Entry) -> None:
        if entry.archive in (MANIFEST, STORED):
            self._end_archive()
            self.onward.open(replace(entry, archive=MAIN, size=UNKNOWN_SIZE))
            return
        if entry.part and entry.part.start:
            self._enter(entry.archive)
        else:
            self._put_header(entry)
        self._member = entry

    def close(self) -> None:
        member, self._member = self._member, None
        if not member:
            self.onward.close()
        elif not member.part or member.part.stop == member.size:
            self._put_framing(_PADDING[: padding_bytes(member.size)])

    def end_range(self, record: RangeEnds) -> None:
        if self._spans:
            self.onward.end_range(record)
        elif self._ranges:
            self._ranges.add(record.ended, record.ended.content_bytes + self._framing_bytes)
        self._framing_bytes = 0

    def turn(self, turn: Turn) -> None:
        if isinstance(turn, TurnEnds):
            self._end_archive()
        self.onward.turn(turn)

    def pause(self) -> None:
        # Small frames compress badly.
        if not self._spans:
            self.onward.pause()

    def finish(self) -> None:
        self._end_archive()
        self.onward.finish()

    def _put_header(self, entry: Entry) -> None:
        self._enter(entry.archive)
        if self._spans and (self._span_bytes >= SPAN_BYTES or entry.path == LABEL_PATH):
            # The label starts a span, so that a reader finds it quickly even where it comes last.
            self.onward.close()
            self._begin_span(entry.archive)
        self._put_framing(memoryview(entry.header or _header_for(entry)))
        self._span_bytes += BLOCK_BYTES + entry.size

    def _put_framing(self, view: memoryview) -> None:
        self.onward.write([view])
        self._framing_bytes += len(view)

    def _enter(self, archive: int) -> None:
        if archive != self._archive:
            self._end_archive()
            self._begin_span(archive)

    def _begin_span(self, archive: int) -> None:
        self._mode = self._mode or self.context.wait(BackupStarted).directory_mode & 0o666
        self.onward.open(Entry(MAIN, Kind.FILE, archive_name(archive), UNKNOWN_SIZE, self._mode))
        self._archive, self._span_bytes = archive, 0

    def _end_archive(self) -> None:
        if self._archive is not None:
            if not self._spans:
                self.onward.write([_PADDING])
            self.onward.close()
            self._archive = None


def _header_for(entry: Entry) -> bytes:
    owner = {"uid": os.geteuid(), "gid": os.getegid(), "mtime": max(0, int(entry.modified_seconds or time.time()))}
    try:
        return make_header(entry.kind, entry.path, entry.size, entry.mode, link_target=entry.link_target, **owner)
    except FormatError as error:
        raise RunError(str(error), "rename it, or use a directory target") from None


def resized(entry: Entry, size: int) -> Entry:
    return replace(entry, size=size, header=entry.header and resized_header(entry.header, size))
