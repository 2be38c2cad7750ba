"""The copy of an encrypted backup's map that the cluster's own hosts can read, though they have no identity.

It is encrypted to the backup's recipients, and to a key that is derived from the nonce in pg_control. Every copy of the
cluster has that nonce, and the store does not. The key opens nothing else of the backup.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, groupby
from typing import IO

import msgspec

from bbpipe.formats.age.keys import Identity, derive_key
from bbpipe.formats.age.payload import open_payload
from bbpipe.formats.map.blocks import BLOCK_BYTES, MapPointer, damaged
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.backup import Backup
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.encryption.stamp import ObjectStamp, read_header
from bbpipe.repository.names import MAP_COPY_NAME, part_name
from bbpipe.repository.record import BackupRecord
from bbpipe.repository.stored_file import StoredFile, stored_file

VERSION = 1
OBJECT_BLOCKS = (1 << 30) // BLOCK_BYTES
"""A larger copy goes on in numbered objects, since each is stored with one request."""
_MAX_HEAD_BYTES = 4096


class _Head(msgspec.Struct, frozen=True):
    """The first line. It says whose map follows, since the store's owner can change the readable record."""

    version: int
    id: str
    parent_id: str | None
    pointer: MapPointer
    """Its offset counts from the end of this line."""


def cluster_identity(nonce: bytes) -> Identity:
    return Identity(derive_key(nonce, b"", b"bbpipe/1 map"))


def encrypt_map(
    blocks: Iterable[bytes], pointer: MapPointer, record: BackupRecord, nonce: bytes, keyring: Keyring, token: str
) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield each object's name and content. `pointer` is that of the map in the base archive."""
    own_pointer = msgspec.structs.replace(pointer, offset=0, prefix_bytes=0)
    head = msgspec.json.encode(_Head(VERSION, record.id, _parent_id(record), own_pointer)) + b"\n"
    for number, pieces in groupby(enumerate(chain([head], blocks)), lambda pair: pair[0] // OBJECT_BLOCKS):
        name, file = part_name(MAP_COPY_NAME, number), keyring.new_file(cluster_identity(nonce).recipient)
        header = file.header(ObjectStamp(token, name, keyring.short_recipients).stanza)
        yield name, chain([header], file.payload.encrypted(piece for _, piece in pieces))


def decrypt_map(backup: Backup, nonce: bytes, into: IO[bytes]) -> MapPointer:
    """Write the copy into an empty file, and say where the map lies there. Raises FormatError if it is damaged."""
    assert backup.record
    for part in stored_file(backup.store, backup.items, MAP_COPY_NAME).parts:
        into.writelines(_decrypted(backup, part, cluster_identity(nonce)))
    into.seek(0)
    try:
        head = msgspec.json.decode(into.readline(_MAX_HEAD_BYTES), type=_Head)
    except msgspec.DecodeError:
        raise damaged(f"{MAP_COPY_NAME} does not say whose it is") from None
    if head.version != VERSION or not head.pointer.is_readable:
        raise RunError(f"the map of {backup.store.location} is of a later bbpipe")
    if (head.id, head.parent_id) != (backup.record.id, _parent_id(backup.record)):
        raise damaged(f"{MAP_COPY_NAME} is of another backup")
    return msgspec.structs.replace(head.pointer, offset=into.tell())


def _decrypted(backup: Backup, part: Piece, identity: Identity) -> Iterator[memoryview]:
    file = StoredFile(backup.store, (part,))
    header = read_header(partial(file.read, 0))
    if not (payload := open_payload(header, [identity])):
        raise damaged(f"this cluster's key does not open {file.name}")
    return payload.decrypted(file.chunks(header.length, first_bytes=backup.store.good_read_bytes))


def _parent_id(record: BackupRecord) -> str | None:
    return record.parent.id if record.parent else None
