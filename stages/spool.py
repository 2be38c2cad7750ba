"""Holds a file that must wait for others, such as a manifest. A large one goes to a temporary file."""

import tempfile
from typing import IO

from bbpipe.pgformats.archives import Entry
from bbpipe.stages.sink import FileSink

MEMORY_BYTES = 1 << 20


def new_spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(MEMORY_BYTES)


def give_spooled(sink: FileSink, entry: Entry, spool: IO[bytes]) -> None:
    spool.seek(0)
    sink.open(entry)
    while data := spool.read(MEMORY_BYTES):
        sink.write([memoryview(data)])
    sink.close()
