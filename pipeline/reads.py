"""What is asked of whoever reads files ahead, be they on a disk or in a store."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from bbpipe.pipeline.engines import EngineChoice

SLICE_BYTES = 512 << 10
"""A large read is handed on in slices, so that each is still in the cache when it is copied."""


class ReadSettings(msgspec.Struct, frozen=True, kw_only=True):
    engine: EngineChoice
    direct: Literal["auto", "on", "off"]
    read_bytes: int
    memory_bytes: int
    queue_depth: int
    threads: int | None = None
    """For the thread engine, if not one for each read in flight."""
    is_live: bool = False
    """The files are a server's, so whatever of them is in the page cache is to stay there."""


class Piece(msgspec.Struct, frozen=True, gc=False):
    """A range of one file or object."""

    name: bytes
    offset: int
    length: int
    runs: Sequence[tuple[int, int]] = ()
    """For a local file: the aligned offsets and lengths of scattered parts, which come as one view instead.

    Whatever of them lies past the end of the file is zeros.
    """


class Unreadable(msgspec.Struct, frozen=True):
    """Stands for that many bytes."""

    length: int
    cause: str
    number: int
    """The errno, or 0 if the file has ended."""

    def __len__(self) -> int:
        return self.length
