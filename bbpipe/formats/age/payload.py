"""Encrypts and decrypts the chunks of an age file, in any order, and makes and checks the header that has their key."""

import os
from collections.abc import Iterable, Iterator, Sequence
from hmac import compare_digest

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from bbpipe.formats.age.header import (
    CHUNK_BYTES,
    NONCE_BYTES,
    STORED_CHUNK_BYTES,
    TAG_BYTES,
    AgeHeader,
    Stanza,
    encode_header,
    signed_text,
)
from bbpipe.formats.age.keys import FILE_KEY_BYTES, Identity, Recipient, derive_key
from bbpipe.pgformats.errors import FormatError

Buffer = bytes | memoryview


class Payload:
    """The cipher of one file's chunks. The caller must never encrypt two different chunks under one number."""

    def __init__(self, key: bytes) -> None:
        self.key = key
        self._cipher = ChaCha20Poly1305(key)

    def encrypt(self, number: int, chunk: Buffer, *, is_last: bool) -> bytes:
        return self._cipher.encrypt(_nonce(number, is_last), chunk, None)

    def encrypt_into(self, first_number: int, chunks: memoryview, out: memoryview) -> None:
        """Encrypt a run of full chunks, none of which is the file's last."""
        encrypt, at = self._cipher.encrypt_into, 0
        for number, start in enumerate(range(0, len(chunks), CHUNK_BYTES), first_number):
            encrypt(_nonce(number, False), chunks[start : start + CHUNK_BYTES], None, out[at : at + STORED_CHUNK_BYTES])
            at += STORED_CHUNK_BYTES

    def decrypt_into(self, number: int, chunk: Buffer, out: memoryview, *, is_last: bool) -> int:
        """Decrypt one chunk, and return its plain size. After a FormatError, `out` holds rubbish."""
        count = len(chunk) - TAG_BYTES
        try:
            # Only an empty file may end with an empty chunk.
            if count > 0 or (count, number) == (0, 0):
                return self._cipher.decrypt_into(_nonce(number, is_last), chunk, None, out[:count])
        except InvalidTag:
            pass
        raise FormatError("it is cut short, or its end was changed" if is_last else "its encrypted data was changed")

    def encrypted(self, pieces: Iterable[Buffer]) -> Iterator[bytes]:
        """Encrypt a whole file, which may be split anywhere."""
        for number, (chunk, is_last) in enumerate(_in_chunks(pieces, CHUNK_BYTES)):
            yield self.encrypt(number, chunk, is_last=is_last)

    def decrypted(self, pieces: Iterable[Buffer]) -> Iterator[memoryview]:
        """Decrypt all that follows a header, which may be split anywhere. A view lasts until the next is asked for."""
        out = memoryview(bytearray(CHUNK_BYTES))
        for number, (chunk, is_last) in enumerate(_in_chunks(pieces, STORED_CHUNK_BYTES)):
            yield out[: self.decrypt_into(number, chunk, out, is_last=is_last)]


class NewFile:
    """A fresh key for one file, wrapped for each recipient."""

    def __init__(self, recipients: Sequence[Recipient]) -> None:
        self._file_key, self.nonce = os.urandom(FILE_KEY_BYTES), os.urandom(NONCE_BYTES)
        self.stanzas = [recipient.wrap(self._file_key) for recipient in recipients]
        self.payload = Payload(derive_key(self._file_key, self.nonce, b"payload"))

    def header(self, *further: Stanza) -> bytes:
        stanzas = [*self.stanzas, *further]
        return encode_header(stanzas, _mac(self._file_key, stanzas), self.nonce)


def open_payload(header: AgeHeader, identities: Sequence[Identity]) -> Payload | None:
    """Check the header's MAC, and return the file's cipher. Return None if the file is for none of the identities."""
    keys = (identity.unwrap(stanza) for identity in identities for stanza in header.stanzas)
    if not (file_key := next(filter(None, keys), None)):
        return None
    # A header has only one spelling, so this is the text that was parsed.
    if not compare_digest(_mac(file_key, header.stanzas), header.mac):
        raise FormatError("its age header was changed")
    return Payload(derive_key(file_key, header.nonce, b"payload"))


def _mac(file_key: bytes, stanzas: Sequence[Stanza]) -> bytes:
    mac = HMAC(derive_key(file_key, b"", b"header"), SHA256())
    mac.update(signed_text(stanzas))
    return mac.finalize()


def _nonce(number: int, is_last: bool) -> bytes:
    return (number << 8 | is_last).to_bytes(12)


def _in_chunks(pieces: Iterable[Buffer], chunk_bytes: int) -> Iterator[tuple[Buffer, bool]]:
    """Each chunk, and whether it is the last. One is held back until a further byte shows that it is not."""
    held = bytearray()
    for piece in pieces:
        view = memoryview(piece)
        while len(held) + len(view) > chunk_bytes:
            count = chunk_bytes - len(held)
            yield memoryview(held + view[:count]) if held else view[:count], False
            held, view = bytearray(), view[count:]
        held += view
    yield memoryview(held), True
