"""The names of a tar backup's archives, and of the numbered objects that make them up."""

import re
from collections import Counter
from collections.abc import Mapping

from bbpipe.stages.files.sink import MAIN, UNFINISHED, WAL
from bbpipe.stages.storage.base import Item, Piece, Store, StoredFile, part_name

PART_NAME = re.compile(
    rb"(?P<archive>(?P<stem>base|pg_wal|[1-9]\d{0,9})\.tar(?P<suffix>\.gz|\.lz4|\.zst)?)(?:\.(?P<number>\d{6}))?"
)


def archive_sizes(items: Mapping[bytes, Item]) -> dict[str, int]:
    """By the name that each archive has, or will have once the backup is finished."""
    sizes: Counter[str] = Counter()
    for name, item in sorted(items.items()):
        if match := PART_NAME.fullmatch(name.removesuffix(UNFINISHED)):
            sizes[match["archive"].decode()] += item.size
    return dict(sizes)


def archive_number(stem: bytes) -> int:
    return int(stem) if stem.isdigit() else {b"base": MAIN, b"pg_wal": WAL}[stem]


def recorded_archive(name: str) -> int:
    """The number of an archive that `archive_sizes` has named."""
    return archive_number(name.encode().partition(b".")[0])


def stored_file(store: Store, items: Mapping[bytes, Item], name: bytes) -> StoredFile:
    """With its numbered objects, up to the first that is missing."""
    parts: list[Piece] = []
    while (part := part_name(name, len(parts))) in items:
        parts.append(Piece(part, 0, items[part].size))
    return StoredFile(store, tuple(parts))
