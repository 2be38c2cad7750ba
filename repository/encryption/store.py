"""The wrapper through which an encrypted backup is read as if it were not."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from bbpipe.formats.age.header import CHUNK_BYTES, STORED_CHUNK_BYTES, chunk_count, plain_bytes
from bbpipe.formats.age.payload import Buffer, Payload
from bbpipe.pgformats.errors import FormatError
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.encryption.stamp import ObjectStamp, read_header
from bbpipe.repository.names import decrypted_name
from bbpipe.repository.record import Encrypted
from bbpipe.repository.stores.base import Content, Item, Store, in_parallel

OUTPUT_BYTES = 4 * CHUNK_BYTES
"""How much is decrypted at a time. It is little enough to be still in the cache when it is unpacked."""

Views = Iterator[memoryview | Unreadable]


class ChangedObjectError(DamageError, FormatError):
    """An object fails to decrypt. As a FormatError, this does not stop a reader that goes on after malformed data."""


@dataclass
class _AgeObject:
    name: str
    stored_bytes: int
    start: int = 0
    """The offset of the first chunk."""
    payload: Payload | None = None
    """The object's cipher, or None if its header is damaged."""
    owner: str | None = None
    """The token of the backup that it was written for, unless another program has encrypted it."""
    finding: str | None = None

    @property
    def size(self) -> int:
        return plain_bytes(self.stored_bytes - self.start)

    @property
    def last_number(self) -> int:
        return chunk_count(self.stored_bytes - self.start) - 1

    def chunks(self, first: int, last: int) -> Piece:
        offset = self.start + first * STORED_CHUNK_BYTES
        end = min(self.stored_bytes, self.start + (last + 1) * STORED_CHUNK_BYTES)
        return Piece(self.name.encode(), offset, end - offset)

    def chunks_with(self, piece: Piece) -> Piece:
        return self.chunks(piece.offset // CHUNK_BYTES, (piece.offset + piece.length - 1) // CHUNK_BYTES)

    def decrypt_into(self, number: int, chunk: Buffer, out: memoryview) -> str | None:
        """Return what is wrong with the chunk, if anything is."""
        if not self.payload:
            return self.finding
        try:
            self.payload.decrypt_into(number, chunk, out, is_last=number == self.last_number)
        except FormatError as error:
            return f"{self.name}: {error}"
        return None


class DecryptingStore(Store):
    """Shows one backup's age files under their plain names and sizes, for reading.

    The constructor checks each file's header and last chunk, and raises IdentityError if no identity opens a file.
    """

    def __init__(self, store: Store, items: Mapping[str, Item], keyring: Keyring, known: Encrypted | None) -> None:
        self.location = store.location
        self.parallel_requests = store.parallel_requests
        self.good_read_bytes = store.good_read_bytes
        self._store = store
        self._keyring = keyring
        self._known = known
        names = {name: plain for name in sorted(items) if (plain := decrypted_name(name))}
        opened = in_parallel(store, lambda name: self._open(name, items[name].size), list(names))
        self._objects = {plain.encode(): each for plain, each in zip(names.values(), opened, strict=True)}
        """By the name that a piece of each has."""
        self._items = {name: item for name, item in items.items() if name not in names}
        self._items |= {names[each.name]: replace(items[each.name], size=each.size) for each in opened}
        self.findings = [each.finding for each in opened if each.finding] or _mixed(opened)

    def items(self, prefix: str = "") -> dict[str, Item]:
        return {name: item for name, item in self._items.items() if name.startswith(prefix)}

    def get(self, name: str, most_bytes: int | None = None) -> bytes:
        size = self._items[name].size
        return self.read(Piece(os.fsencode(name), 0, size if most_bytes is None else min(size, most_bytes)))

    def read(self, piece: Piece) -> bytes:
        if not (found := self._objects.get(piece.name)):
            return self._store.read(piece)
        if not piece.length:
            return b""
        stored = found.chunks_with(piece)
        # If the object has become shorter, the padding fails to decrypt, and so shows as damage.
        chunks = self._store.read(stored).ljust(stored.length, b"\0")
        data = bytearray()
        for view in _decrypted(found, piece, iter([memoryview(chunks)]), memoryview(bytearray(OUTPUT_BYTES))):
            if isinstance(view, Unreadable):
                raise ChangedObjectError(f"{self.location}/{view.cause}", "use another copy or another backup")
            data += view
        return bytes(data)

    def stream(self, pieces: Iterator[Piece | None], settings: ReadSettings, context: Context) -> Views:
        asked: deque[Piece] = deque()

        def stored_pieces() -> Iterator[Piece | None]:
            for piece in pieces:
                if piece is None:
                    yield None
                elif piece.length:
                    asked.append(piece)
                    found = self._objects.get(piece.name)
                    yield found.chunks_with(piece) if found else piece

        out = memoryview(bytearray(OUTPUT_BYTES))
        stored = self._store.stream(stored_pieces(), settings, context)
        for first in stored:
            piece = asked.popleft()
            if found := self._objects.get(piece.name):
                yield from _decrypted(found, piece, _take(found.chunks_with(piece).length, first, stored), out)
            else:
                yield from _take(piece.length, first, stored)

    def folders(self) -> list[Store]:
        return self._store.folders()

    def parent(self) -> Store:
        return self._store.parent()

    def child(self, name: str) -> Store:
        return self._store.child(name)

    def put(self, name: str, content: Content) -> None:
        raise NotImplementedError

    def put_if_absent(self, name: str, content: Content) -> bool:
        raise NotImplementedError

    def remove(self, names: Sequence[str]) -> None:
        raise NotImplementedError

    def _open(self, name: str, stored_bytes: int) -> _AgeObject:
        found, known = _AgeObject(name, stored_bytes), self._known
        try:
            header = read_header(partial(self._store.get, name))
            found.start = header.length
            if stamp := ObjectStamp.of(header):
                stamp.require_place(known.token if known else None, name)
                found.owner = stamp.owner
            recipients = known.recipients if known and stamp else ()
            found.payload = self._keyring.open(header, f"{self.location}/{name}", recipients)
        except FormatError as error:
            found.finding = f"{name}: {error}"
            return found
        # Only the last chunk shows that the object has the size which it was written with.
        last = found.chunks(found.last_number, found.last_number)
        chunk = self._store.read(last) if last.length > 0 else b""
        found.finding = found.decrypt_into(found.last_number, chunk, memoryview(bytearray(CHUNK_BYTES)))
        return found


def _mixed(objects: Sequence[_AgeObject]) -> list[str]:
    """Without the readable manifest, nothing says which backup this is. Its objects must still agree on one."""
    name_by_owner = {each.owner: each.name for each in objects if each.owner}
    if len(name_by_owner) > 1:
        return [f"{' and '.join(name_by_owner.values())} are of different backups"]
    return []


def _take(count: int, first: memoryview | Unreadable, more: Views) -> Views:
    """Yield the views of one piece of `count` bytes. No view of a store's stream has bytes of two pieces."""
    yield first
    count -= len(first)
    while count:
        count -= len(view := next(more))
        yield view


def _decrypted(found: _AgeObject, piece: Piece, stored: Views, out: memoryview) -> Views:
    """Turn the chunks that hold a piece into just that piece."""
    position, end = piece.offset, piece.offset + piece.length
    low = high = 0
    """The part of `out` that is decrypted, and has yet to be given."""
    for number, chunk in enumerate(_whole_chunks(stored), piece.offset // CHUNK_BYTES):
        skipped = position % CHUNK_BYTES
        count = min(CHUNK_BYTES - skipped, end - position)
        position += count
        cause = chunk if isinstance(chunk, str) else found.decrypt_into(number, chunk, out[high:])
        if not cause:
            low, high = low + skipped, high + skipped + count
        if cause or high == len(out) or position == end:
            if high:
                yield out[low:high]
            low = high = 0
        if cause:
            yield Unreadable(count, cause, 0)


def _whole_chunks(views: Views) -> Iterator[Buffer | str]:
    """Each chunk, or the reason why it could not be read. Only one that lies in two views is copied."""
    held, cause = bytearray(), None
    for each in views:
        view = memoryview(bytes(each.length)) if isinstance(each, Unreadable) else each
        while view:
            part, view = view[: STORED_CHUNK_BYTES - len(held)], view[STORED_CHUNK_BYTES - len(held) :]
            cause = each.cause if isinstance(each, Unreadable) else cause
            if len(part) < STORED_CHUNK_BYTES:
                held += part
                if len(held) < STORED_CHUNK_BYTES:
                    break
                part, held = memoryview(held), bytearray()
            yield cause or part
            cause = None
    if held:
        yield cause or memoryview(held)
