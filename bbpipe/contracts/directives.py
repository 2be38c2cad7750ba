"""The directives of an extents ring.

Each slot stands alone, so any writer can take any slot. The exceptions are `Removal` and `Cut`, which later slots must
not overtake. The producer sees to that by waiting.
"""

import msgspec

from bbpipe.pipeline.messages import Fact

DIRECTIVE_BYTES = 32 << 10
"""The size of a slot's directive area."""
SMALL_FILE_BYTES = 128 << 10
"""Below this, a buffered write beats preallocation and a direct one."""


class Directory(msgspec.Struct, array_like=True, tag=0, gc=False):
    root: int
    path: bytes
    mode: int


class Extent(msgspec.Struct, array_like=True, tag=1, gc=False):
    """`length` bytes at `start` in the slot go to `offset` in the file.

    Both are page-aligned unless the file is small, and so is `length` unless the extent `closes` the file.
    """

    root: int
    path: bytes
    mode: int
    size: int
    """The final size. It may be `UNKNOWN_SIZE` until the extent that closes the file."""
    keep_bytes: int | None
    """For a patch, how much of the existing file stays. None for a new file."""
    offset: int
    start: int
    length: int = 0
    opens: bool = False
    closes: bool = False

    @property
    def is_small(self) -> bool:
        return self.opens and self.closes and self.size < SMALL_FILE_BYTES and self.keep_bytes is None


class Milestone(msgspec.Struct, array_like=True, tag=2, gc=False):
    """A point in what a stage has given its sink. Each stage's tokens only grow."""

    stage: str
    token: int


class Removal(msgspec.Struct, array_like=True, tag=3, gc=False):
    """A file or directory from before this run is to go. It may be gone, and a directory that is not empty stays."""

    root: int
    path: bytes
    is_directory: bool


class Cut(msgspec.Struct, array_like=True, tag=4, gc=False):
    """A file from before this run is to be shortened to that size."""

    root: int
    path: bytes
    size: int


class TurnBegins(msgspec.Struct, array_like=True, tag=5, gc=False):
    """What follows comes after the turn before it in the archives, whichever lane had that. Turns count from 0."""

    number: int


class TurnEnds(msgspec.Struct, array_like=True, tag=6, gc=False):
    pass


Turn = TurnBegins | TurnEnds
Directive = Directory | Extent | Milestone | Removal | Cut | Turn

encode_directives = msgspec.msgpack.Encoder().encode
decode_directives = msgspec.msgpack.Decoder(list[Directive]).decode


class Owner(msgspec.Struct, frozen=True):
    uid: int
    gid: int


class Roots(Fact, frozen=True):
    """The directories that paths in directives are relative to. They exist, and writing may begin."""

    paths: dict[int, bytes]
    directory_mode: int
    owner: Owner | None
    """Who is to own the new files and directories, or None for the user who runs bbpipe."""
    mount_points: tuple[bytes, ...] = ()
    """Directories below the roots that were there before, and so may be on other filesystems."""
