"""The header of an age file, and the sizes of the chunks that follow it."""

import base64
import re
from collections.abc import Sequence

import msgspec

from bbpipe.pgformats.errors import FormatError

MAGIC = b"age-encryption.org/"
ARMOR = b"-----BEGIN AGE ENCRYPTED FILE-----"
NONCE_BYTES = TAG_BYTES = 16
CHUNK_BYTES = 64 << 10
STORED_CHUNK_BYTES = CHUNK_BYTES + TAG_BYTES
MAX_HEADER_BYTES = 64 << 20

_VERSION_LINE, _MAC_MARK = MAGIC + b"v1\n", b"---"
_COLUMNS, _MAC_LINE_BYTES = 64, len(b"--- \n") + 43
_ARGUMENTS = re.compile(rb"->((?: [!-~]+)+)")


class Stanza(msgspec.Struct, frozen=True):
    """The first argument says what kind it is. A reader ignores the kinds that it does not know."""

    arguments: tuple[str, ...]
    body: bytes


class AgeHeader(msgspec.Struct, frozen=True):
    stanzas: tuple[Stanza, ...]
    mac: bytes
    nonce: bytes
    length: int
    """Where in the file the first chunk starts."""


def encode_base64(data: bytes) -> bytes:
    return base64.b64encode(data).rstrip(b"=")


def decode_base64(text: bytes) -> bytes:
    """Decode unpadded base64. As age demands, any spelling but the canonical one is refused."""
    try:
        data = base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise _malformed() from None
    if encode_base64(data) != text:
        raise _malformed()
    return data


def signed_text(stanzas: Sequence[Stanza]) -> bytes:
    """The part of a header that its MAC covers."""
    lines = []
    for stanza in stanzas:
        body = encode_base64(stanza.body)
        lines.append(b"-> " + " ".join(stanza.arguments).encode())
        # A body ends with its first short line, which may be empty.
        lines += (body[start : start + _COLUMNS] for start in range(0, len(body) + 1, _COLUMNS))
    return _VERSION_LINE + b"\n".join([*lines, _MAC_MARK])


def encode_header(stanzas: Sequence[Stanza], mac: bytes, nonce: bytes) -> bytes:
    return b"%b %b\n%b" % (signed_text(stanzas), encode_base64(mac), nonce)


def parse_header(start: bytes) -> AgeHeader | None:
    """Read the header in a file's first bytes. None means that more of them are needed."""
    _check_version(start)
    mac_at = start.find(b"\n" + _MAC_MARK) + 1
    nonce_at = mac_at + _MAC_LINE_BYTES
    if not mac_at or len(start) < nonce_at + NONCE_BYTES:
        if len(start) >= MAX_HEADER_BYTES:
            raise FormatError(f"its age header does not end within {MAX_HEADER_BYTES >> 20} MiB")
        return None
    stanzas = _parse_stanzas(start[len(_VERSION_LINE) : mac_at].split(b"\n")[:-1])
    if not (stanzas and (mac := re.fullmatch(rb"--- (\S+)\n", start[mac_at:nonce_at]))):
        raise _malformed()
    return AgeHeader(stanzas, decode_base64(mac[1]), start[nonce_at : nonce_at + NONCE_BYTES], nonce_at + NONCE_BYTES)


def chunk_count(stored_bytes: int) -> int:
    """The number of chunks in a file with `stored_bytes` after its header. Even an empty file has one."""
    return max(1, -(-stored_bytes // STORED_CHUNK_BYTES))


def plain_bytes(stored_bytes: int) -> int:
    """The size that `stored_bytes` of chunks decrypt to. A last chunk that is cut inside its tag counts as empty."""
    full_chunks, rest = divmod(stored_bytes, STORED_CHUNK_BYTES)
    return full_chunks * CHUNK_BYTES + max(0, rest - TAG_BYTES)


def _check_version(start: bytes) -> None:
    if _VERSION_LINE.startswith(start[: len(_VERSION_LINE)]):
        return
    if start.startswith(ARMOR):
        raise FormatError("it is an age file in ASCII armor, and bbpipe reads only binary ones")
    if start.startswith(MAGIC + b"v1\r"):
        raise FormatError("its line ends were changed to CRLF, as by a transfer in text mode")
    raise FormatError("it does not start as an age file of version 1 does")


def _parse_stanzas(lines: list[bytes]) -> tuple[Stanza, ...]:
    stanzas, remaining = [], iter(lines)
    for first_line in remaining:
        body = []
        for line in remaining:
            body.append(line)
            if len(line) != _COLUMNS:
                break
        if not ((match := _ARGUMENTS.fullmatch(first_line)) and body and len(body[-1]) < _COLUMNS):
            raise _malformed()
        stanzas.append(Stanza(tuple(match[1].decode().split()), decode_base64(b"".join(body))))
    return tuple(stanzas)


def _malformed() -> FormatError:
    return FormatError("its age header is malformed")
