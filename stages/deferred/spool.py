"""Holds a file that must wait for others, such as a manifest. A large one goes to a temporary file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.archives import Entry
from bbpipe.pipeline.errors import os_failure

MEMORY_BYTES = 1 << 20


def large_files_folder() -> str:
    """Where a temporary file goes that grows with the cluster. Unlike /tmp, /var/tmp is hardly ever in memory."""
    return "/var/tmp" if not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()


def new_spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(MEMORY_BYTES)


@contextmanager
def naming_temporary_folder() -> Iterator[None]:
    """Report a failed write to a temporary file under the name of its folder, since the file itself has none."""
    try:
        yield
    except OSError as error:
        raise os_failure("write to", tempfile.gettempdir(), error) from None


def give_spooled(sink: FileSink, entry: Entry, spool: IO[bytes]) -> None:
    spool.seek(0)
    sink.open(entry)
    while data := spool.read(MEMORY_BYTES):
        sink.write([memoryview(data)])
    sink.close()
