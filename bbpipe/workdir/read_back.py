"""Reads a kept file again, to checksum it and to check its pages."""

import os

import msgspec

from bbpipe.pgformats.checksums import Algorithm, new_checksum
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.relations import PAGE_BYTES, SEGMENT_BLOCKS, parse_relation_path
from bbpipe.pipeline._native import first_bad_page
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError
from bbpipe.workdir.kept import KeptFile

READ_BYTES = 1 << 20

_ANY_LSN = (1 << 64) - 1
"""A page of rubbish has any LSN, so none is excused as being newer than the backup."""
_LSN_BYTES, _UPPER_AT, _LAYOUT_AT = 8, 14, 18
_LAYOUT = (PAGE_BYTES | 4).to_bytes(2, "little")
"""The page size and the version of the page's layout."""
_ZERO_PAGE = bytes(PAGE_BYTES)


def read_back(
    kept: KeptFile, location: bytes, algorithm: Algorithm, context: Context, *, has_page_checksums: bool
) -> KeptFile | None:
    """The file with its checksum, or None if it has a bad page."""
    algorithm = algorithm if kept.algorithm == "none" else kept.algorithm
    checksum, relation = new_checksum(algorithm), parse_relation_path(kept.path)
    block = relation.segment * SEGMENT_BLOCKS if relation else 0
    with open(location, "rb") as file:
        while data := file.read(READ_BYTES):
            context.check()
            if not _has_page_headers(data) or (has_page_checksums and first_bad_page(data, block, _ANY_LSN) >= 0):
                return None
            checksum.update_all([data])
            block += len(data) // PAGE_BYTES
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if kept.digest and checksum.digest() != kept.digest:
        raise DamageError(f"{shown(kept.path)} has changed since it was copied", "check the disk, and run again")
    return msgspec.structs.replace(kept, algorithm=algorithm, digest=checksum.digest())


def _has_page_headers(data: bytes) -> bool:
    """Whether each page is all zeros or has a likely header.

    This covers the pages that `first_bad_page` skips: those that look new, and those whose LSN has all bits set.
    """
    for start in range(0, len(data), PAGE_BYTES):
        is_in_use = (
            data.startswith(_LAYOUT, start + _LAYOUT_AT)
            and not data.startswith(b"\0\0", start + _UPPER_AT)
            and not data.startswith(b"\xff" * _LSN_BYTES, start)
        )
        if not (is_in_use or data.startswith(_ZERO_PAGE, start)):
            return False
    return True
