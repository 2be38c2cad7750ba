"""One reader's overlays, which it plans when it takes a section, or else when a file comes."""

from collections.abc import Iterable

from bbpipe.stages.sources.stored.chain.combination import Combination, FileLayout
from bbpipe.stages.sources.stored.chain.fetcher import PatchFetcher
from bbpipe.stages.sources.stored.chain.overlay import Overlay


class Overlays:
    def __init__(self, combination: Combination, fetcher: PatchFetcher) -> None:
        self.combination = combination
        self.fetcher = fetcher
        self._planned: dict[tuple[bytes, int], Overlay] = {}

    def layout(self, backup: int, path: bytes, size: int) -> FileLayout | None:
        """None unless this file of that backup is a base which the newer backups change."""
        number = self.combination.bases.based_number(backup, path)
        layout = self.combination.layout(number, path) if number is not None else None
        return layout if layout and layout.changes(size) else None

    def expect(self, overlays: Iterable[tuple[bytes, Overlay]]) -> None:
        """These parts of the files with these paths are to come, in this order."""
        planned = {(path, overlay.part.start): overlay for path, overlay in overlays}
        self._planned |= planned
        self.fetcher.schedule(planned.values())

    def take(self, backup: int, path: bytes, size: int, part: range) -> Overlay | None:
        """For the part of a base that has just come. None if it stays as it is."""
        if overlay := self._planned.pop((path, part.start), None):
            return overlay
        if not (layout := self.layout(backup, path, size)):
            return None
        self.fetcher.schedule([overlay := Overlay(layout, size, part)])
        return overlay
