"""Makes what follows an archive's last member: the terminator, and in the base archive, the backup's map."""

import os
import time
from collections.abc import Iterator

from bbpipe.contracts.facts import BackupStarted
from bbpipe.formats.compression import Frame, crc32, make_frame
from bbpipe.formats.frames import GZIP_HEADER, Method
from bbpipe.formats.map.blocks import (
    MEMBER_PATH,
    VERSION,
    BlockEncoder,
    MapPointer,
    Prefix,
    no_prefix,
    skippable_frame,
    stored_bytes,
    stored_deflate_block,
)
from bbpipe.pgformats.tar import TERMINATOR, Kind, make_header, padding_bytes
from bbpipe.pipeline.context import Context
from bbpipe.stages.deferred.map_log import MapBody, MapLog, Mapped


def is_map_a_member(method: Method | None) -> bool:
    """Only lz4, zstd and `pages` have frames that their readers skip."""
    return not method or method.compression == "gzip"


def ending(method: Method | None, offset: int, log: MapLog | None, context: Context) -> Iterator[Frame]:
    """The last frames of an archive that has `offset` stored bytes so far. With a `log`, they hold its map."""
    is_gzip = bool(method and method.compression == "gzip")
    body = log.body(len(GZIP_HEADER) if is_gzip else 0, context) if log else None
    terminator = make_frame(method, memoryview(TERMINATOR))
    if not body:
        yield terminator
    elif is_map_a_member(method):
        size = stored_bytes(body.size, 0)
        header = make_frame(method, memoryview(_header(size, context)))
        yield header
        yield from _blocks(body, offset + len(header.stored), stored_deflate_block if is_gzip else no_prefix, context)
        yield make_frame(method, memoryview(bytes(padding_bytes(size)) + TERMINATOR))
    else:
        yield terminator
        yield from _blocks(body, offset + len(terminator.stored), skippable_frame, context)


def _header(size: int, context: Context) -> bytes:
    mode = context.wait(BackupStarted).directory_mode & 0o666
    return make_header(Kind.FILE, MEMBER_PATH, size, mode, mtime=int(time.time()), uid=os.geteuid(), gid=os.getegid())


def _blocks(body: MapBody, offset: int, prefix: Prefix, context: Context) -> Iterator[Frame]:
    blocks = BlockEncoder(body.pieces)
    for block in blocks:
        stored = memoryview(prefix(len(block)) + block)
        yield Frame(stored, 0, 0) if prefix is skippable_frame else Frame(stored, len(block), crc32(block))
    pointer = MapPointer(VERSION, offset, body.size, len(prefix(0)), blocks.checksum)
    context.post(Mapped(pointer, body.archives, body.seed))
