"""Has S3 check each part by a CRC32C that follows it, which takes a tenth of the time of a signed SHA-256.

Some stores ignore such a trailer, or store it as content. So it is used only after a trial.
"""

from base64 import b64encode
from collections.abc import Callable
from typing import Any

from fastcrc import crc32

from bbpipe.repository.stores.transfer import ViewStream

ALGORITHM = "CRC32C"
_TRAILER = "x-amz-checksum-crc32c"
_CHUNK_BYTES = 8 << 20
"""MinIO takes at most twice this."""
_MISMATCH_CODES = ("BadDigest", "XAmzContentChecksumMismatch")
_VAGUE_CODE = "InvalidDigest"
"""SeaweedFS refuses a wrong checksum with this. Another store may mean that it cannot read any."""
_SAMPLE = b"bbpipe" * 200
"""For a wrong checksum of only a few bytes, SeaweedFS gives an internal error."""


class TrailedPart(ViewStream):
    """A part in S3's chunked encoding, with its checksum at the end."""

    def __init__(self, content: bytes | memoryview, checksum: str | None = None) -> None:
        self.content_bytes = len(content)
        self.checksum = checksum or _checksum_of(content)
        views, line_end = list[bytes | memoryview](), b""
        for start in range(0, len(content), _CHUNK_BYTES):
            chunk = content[start : start + _CHUNK_BYTES]
            views += [b"%b%x\r\n" % (line_end, len(chunk)), chunk]
            line_end = b"\r\n"
        super().__init__(*views, line_end + f"0\r\n{_TRAILER}:{self.checksum}\r\n\r\n".encode())


def announce_trailers(client: Any) -> None:
    """Let the client send a `TrailedPart`. Its own trailers need TLS and a further package, and copy the content."""
    client.meta.events.register("before-sign.s3.UploadPart", _announce)


def is_trailer_checked(refusal_of: Callable[[TrailedPart], str | None]) -> bool:
    """Try a wrong checksum. `refusal_of` sends a part, and gives the store's error code, or None if it is taken."""
    code = refusal_of(TrailedPart(_SAMPLE, _checksum_of(_SAMPLE.upper())))
    if code == _VAGUE_CODE:
        return refusal_of(TrailedPart(_SAMPLE)) is None
    return code in _MISMATCH_CODES


def _checksum_of(content: bytes | memoryview) -> str:
    return b64encode(crc32.iscsi(content).to_bytes(4, "big")).decode()


def _announce(request: Any, **_: Any) -> None:
    if isinstance(part := request.data, TrailedPart):
        # This makes the signature leave the content out.
        request.context["checksum"] = {"request_algorithm": {"in": "trailer", "name": _TRAILER}}
        request.headers["Content-Encoding"] = "aws-chunked"
        request.headers["X-Amz-Trailer"] = _TRAILER
        request.headers["X-Amz-Decoded-Content-Length"] = str(part.content_bytes)
