"""Fetches the patches' pages for one reader, ahead of their use and in few requests."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter

import msgspec

from bbpipe.formats.map.reader import MappedFrame
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.quantities import MIB
from bbpipe.stages.sources.stored.chain.layers import Layer, StoredPatch
from bbpipe.stages.sources.stored.chain.overlay import Overlay
from bbpipe.stages.sources.stored.intake import Intake

MIN_REQUEST_BYTES, MAX_REQUEST_BYTES = 128 << 10, 4 * MIB
GAP_BYTES = 64 << 10
"""A shorter gap between two frames is not worth a further request."""


class FetchSettings(msgspec.Struct, frozen=True, kw_only=True):
    layers: int
    threads: int
    memory_bytes: int
    """Half of it is for the requests that are under way, and half for the one of each layer that is in use."""


@dataclass(eq=False, slots=True)
class _Request:
    """Frames of one archive that lie close together."""

    layer: Layer
    archive: int
    offset: int
    length: int
    hashed: list[tuple[StoredPatch, range]] = field(default_factory=list)
    """The blocks whose hashes come with it."""
    answer: Future[tuple[memoryview, list[bytes]]] | None = None
    is_queued: bool = False
    is_used: bool = False


@dataclass(eq=False, slots=True)
class PageBatch:
    """The pages that one patch gives, of those that end in one frame."""

    patch: StoredPatch
    indexes: Sequence[int]
    span: range
    """All indexes from the first to the last."""
    place: int
    """The offset of the first in the finished file."""
    frames: Sequence[MappedFrame]
    requests: list[_Request] = field(default_factory=list)
    """One for each frame."""
    hashes_number: int = 0
    """Which of the last request's `hashed` is this batch's."""


class PatchFetcher:
    """Overlays are best used in the order in which they were scheduled. Any other costs only time."""

    def __init__(self, settings: FetchSettings, intake: Intake) -> None:
        self._intake = intake
        self._ahead_bytes = settings.memory_bytes // 2
        share_bytes = self._ahead_bytes // max(1, settings.layers)
        self._request_bytes = min(MAX_REQUEST_BYTES, max(MIN_REQUEST_BYTES, share_bytes))
        self._pool = ThreadPoolExecutor(settings.threads, "patches")
        self._waiting, self._started = deque[_Request](), deque[_Request]()
        self._started_bytes = 0
        self._last_frames: dict[Layer, tuple[int, MappedFrame, memoryview]] = {}
        """For each layer, the archive, frame and content that were unpacked last. The next file may lie there too."""

    def schedule(self, overlays: Iterable[Overlay]) -> None:
        """Give each overlay its batches, and start on the requests for them."""
        batches: list[PageBatch] = []
        for overlay in overlays:
            unsorted = (batch for source in overlay.sources for batch in _batches(*source))
            overlay.batches.extend(sorted(unsorted, key=attrgetter("place")))
            batches += overlay.batches
        requests = self._requests(batches)
        for batch in batches:
            key = batch.patch.layer, batch.patch.member.archive
            batch.requests = [requests[key][frame] for frame in batch.frames]
            batch.hashes_number = len(batch.requests[-1].hashed)
            batch.requests[-1].hashed.append((batch.patch, batch.span))
            for request in batch.requests:
                if not request.is_queued:
                    request.is_queued = True
                    self._waiting.append(request)
        self._start_more()

    def pages(self, batch: PageBatch) -> Iterator[tuple[int, memoryview]]:
        """Each page, checked, with its offset in the finished file. Damage is reported, and gives zeros."""
        patch, span = batch.patch, batch.span
        try:
            content = self._content(batch)
        except FormatError as error:
            patch.layer.found(f"{error}, in {patch.name}, which lacks {len(batch.indexes) * PAGE_BYTES} bytes")
            content = memoryview(bytes(len(span) * PAGE_BYTES))
        blocks, first = patch.header.blocks, span.start
        for index in batch.indexes:
            start = (index - first) * PAGE_BYTES
            yield blocks[index] * PAGE_BYTES, content[start : start + PAGE_BYTES]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _requests(self, batches: list[PageBatch]) -> dict[tuple[Layer, int], dict[MappedFrame, _Request]]:
        """The request for each of the batches' frames, by layer and archive."""
        frames = defaultdict[tuple[Layer, int], set[MappedFrame]](set)
        for batch in batches:
            frames[batch.patch.layer, batch.patch.member.archive].update(batch.frames)
        return {key: dict(self._joined(*key, each)) for key, each in frames.items()}

    def _joined(self, layer: Layer, archive: int, frames: set[MappedFrame]) -> Iterator[tuple[MappedFrame, _Request]]:
        request = None
        for frame in sorted(frames, key=attrgetter("stored_offset")):
            start, stop = frame.stored_offset, frame.stored_offset + frame.stored_bytes
            is_near = request and start - (request.offset + request.length) <= GAP_BYTES
            if request and is_near and stop - request.offset <= self._request_bytes:
                request.length = max(request.length, stop - request.offset)
            else:
                request = _Request(layer, archive, start, stop - start)
            yield frame, request

    def _content(self, batch: PageBatch) -> memoryview:
        """All pages from the batch's first to its last."""
        patch, span = batch.patch, batch.span
        start = patch.blocks_offset + span.start * PAGE_BYTES
        stop = start + len(span) * PAGE_BYTES
        views = [
            self._unpacked(frame, request)[max(0, start - frame.tar_offset) : stop - frame.tar_offset]
            for frame, request in zip(batch.frames, batch.requests, strict=True)
        ]
        content = views[0] if len(views) == 1 else memoryview(b"".join(views))
        try:
            patch.layer.check(patch, span, content, self._answer(batch.requests[-1])[1][batch.hashes_number])
        except FormatError as error:
            patch.layer.found(f"{patch.name}: {error}")
        return content

    def _unpacked(self, frame: MappedFrame, request: _Request) -> memoryview:
        layer, archive = request.layer, request.archive
        last = self._last_frames.get(layer)
        if not last or last[:2] != (archive, frame):
            stored = self._answer(request)[0][frame.stored_offset - request.offset :][: frame.stored_bytes]
            last = self._last_frames[layer] = archive, frame, layer.unpack(archive, frame, stored)
        return last[2]

    def _answer(self, request: _Request) -> tuple[memoryview, list[bytes]]:
        # All that were to be used before this one count as used, so that none which was skipped holds up the rest.
        while not request.is_used:
            passed = self._started.popleft()
            passed.is_used = True
            self._started_bytes -= passed.length
            if passed.layer.is_source:
                self._intake.count_bytes(passed.length)
            self._start_more()
        context = self._intake.context
        assert request.answer
        if not request.answer.done():
            with context.timed(context.starved):
                context.result_of(request.answer)
        return request.answer.result()

    def _start_more(self) -> None:
        while self._waiting and self._started_bytes < self._ahead_bytes:
            request = self._waiting.popleft()
            request.answer = self._pool.submit(self._fetch, request)
            self._started.append(request)
            self._started_bytes += request.length

    def _fetch(self, request: _Request) -> tuple[memoryview, list[bytes]]:
        layer = request.layer
        stored = layer.read(request.archive, request.offset, request.length)
        return stored, [layer.hashes(patch, span, self._intake.context) for patch, span in request.hashed]


def _batches(patch: StoredPatch, indexes: Sequence[int]) -> Iterator[PageBatch]:
    offset, blocks = patch.blocks_offset, patch.header.blocks
    frames = patch.layer.frames(patch, offset + indexes[0] * PAGE_BYTES, offset + (indexes[-1] + 1) * PAGE_BYTES)
    done = 0
    for number, frame in enumerate(frames):
        ended_pages = (frame.tar_offset + frame.tar_bytes - offset) // PAGE_BYTES
        if (stop := bisect_right(indexes, ended_pages - 1)) > done:
            first = number
            while frames[first].tar_offset > offset + indexes[done] * PAGE_BYTES:
                first -= 1
            span = range(indexes[done], indexes[stop - 1] + 1)
            yield PageBatch(
                patch, indexes[done:stop], span, blocks[span.start] * PAGE_BYTES, frames[first : number + 1]
            )
            done = stop
