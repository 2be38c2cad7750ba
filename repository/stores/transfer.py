"""Hands the content of an upload to a store's client without a copy."""

import os
from base64 import b64encode
from bisect import bisect_right
from hashlib import md5
from itertools import accumulate
from typing import IO

from bbpipe.pipeline.quantities import MIB


class ViewStream:
    """Shows memory as a file, since a store's client takes no memoryview, and bytes would be a copy."""

    def __init__(self, *views: bytes | memoryview) -> None:
        """The file is the views one after another. A read stops at the end of a view."""
        self._views = [memoryview(view) for view in views]
        self._starts = list(accumulate(map(len, views), initial=0))
        self._position = 0

    def read(self, size: int = -1) -> memoryview:
        index = min(bisect_right(self._starts, self._position), len(self._views)) - 1
        rest = self._views[index][self._position - self._starts[index] :]
        piece = rest if size < 0 else rest[:size]
        self._position += len(piece)
        return piece

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._starts[-1]}[whence]
        return self._position

    def tell(self) -> int:
        return self._position


def content_md5(body: bytes | memoryview | IO[bytes]) -> str:
    digest = md5(usedforsecurity=False)
    if isinstance(body, bytes | memoryview):
        digest.update(body)
    else:
        body.seek(0)
        while data := body.read(MIB):
            digest.update(data)
    return b64encode(digest.digest()).decode()
