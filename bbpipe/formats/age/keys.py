"""age's X25519 keys: a recipient wraps a file's key, and its identity unwraps it. No error quotes a key."""

from contextlib import suppress

import bech32
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from bbpipe.formats.age.header import TAG_BYTES, Stanza, decode_base64, encode_base64
from bbpipe.pgformats.errors import FormatError

FILE_KEY_BYTES = 16

_KIND, _KEY_BYTES = "X25519", 32
_RECIPIENT_PREFIX, _IDENTITY_PREFIX = "age", "age-secret-key-"
_WRAP_NONCE = bytes(12)
"""A fixed nonce is safe, since each wrapping key is used only once."""


def derive_key(secret: bytes, salt: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), _KEY_BYTES, salt, purpose).derive(secret)


class Recipient:
    def __init__(self, public: bytes) -> None:
        self.public = public
        self.text: str = bech32.bech32_encode(_RECIPIENT_PREFIX, bech32.convertbits(public, 8, 5) or [])

    @classmethod
    def parse(cls, text: str) -> "Recipient":
        recipient = cls(_decode_key(text, _RECIPIENT_PREFIX))
        try:
            recipient.wrap(bytes(FILE_KEY_BYTES))
        except ValueError:
            raise FormatError("it is a weak key, with which anyone could decrypt") from None
        return recipient

    def wrap(self, file_key: bytes) -> Stanza:
        ephemeral = X25519PrivateKey.generate()
        share = ephemeral.public_key().public_bytes_raw()
        wrapper = self.wrapper(ephemeral.exchange(X25519PublicKey.from_public_bytes(self.public)), share)
        return Stanza((_KIND, encode_base64(share).decode()), wrapper.encrypt(_WRAP_NONCE, file_key, None))

    def wrapper(self, shared_secret: bytes, share: bytes) -> ChaCha20Poly1305:
        return ChaCha20Poly1305(derive_key(shared_secret, share + self.public, b"age-encryption.org/v1/X25519"))


class Identity:
    def __init__(self, private: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(private)
        self.recipient = Recipient(self._private.public_key().public_bytes_raw())

    @classmethod
    def parse(cls, text: str) -> "Identity":
        return cls(_decode_key(text, _IDENTITY_PREFIX))

    def unwrap(self, stanza: Stanza) -> bytes | None:
        """The file's key, or None if the stanza is for someone else."""
        if stanza.arguments[0] != _KIND:
            return None
        share = decode_base64(stanza.arguments[-1].encode())
        if (len(stanza.arguments), len(share), len(stanza.body)) != (2, _KEY_BYTES, FILE_KEY_BYTES + TAG_BYTES):
            raise FormatError("its age header has a malformed X25519 stanza")
        try:
            shared_secret = self._private.exchange(X25519PublicKey.from_public_bytes(share))
        except ValueError:
            raise FormatError("its age header has a weak X25519 share") from None
        with suppress(InvalidTag):
            return self.recipient.wrapper(shared_secret, share).decrypt(_WRAP_NONCE, stanza.body, None)
        return None


def _decode_key(text: str, prefix: str) -> bytes:
    text = text.strip().lower()
    if text.rpartition("1")[0] != prefix:
        shown = prefix.upper() if prefix == _IDENTITY_PREFIX else prefix
        raise FormatError(f"it is not an X25519 key of the form {shown}1...")
    _, digits = bech32.bech32_decode(text)
    key = bech32.convertbits(digits, 5, 8, False) if digits else None
    if not key or len(key) != _KEY_BYTES:
        raise FormatError("it is mistyped or cut short")
    return bytes(key)
