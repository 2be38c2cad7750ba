"""The sink that encrypts archives on their way into the stream of slots. Each lane encrypts its own turns."""

import ctypes
import math
import time
from functools import partial

import msgspec

from bbpipe.contracts.directives import Milestone
from bbpipe.contracts.sink import PiecesToSum
from bbpipe.formats.age.header import CHUNK_BYTES, STORED_CHUNK_BYTES
from bbpipe.formats.age.payload import Payload
from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, UNKNOWN_SIZE, Entry
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline._native import gather_cached, gather_cached_crc32c
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.joint_outbox import Room
from bbpipe.pipeline.memory import anonymous_shared_memory, round_up
from bbpipe.pipeline.sharing import SharedValue
from bbpipe.repository.names import AGE, part_name
from bbpipe.stages.deferred.encrypted_backup import EncryptedBackup
from bbpipe.stages.deferred.spool import naming_temporary_folder
from bbpipe.stages.sinks.splice import Splice, SpliceSink

LONE_LANE_CHUNKS = 8
"""A lane that is alone gathers this many chunks before it encrypts them. More would not stay in its cache."""


class ObjectRules(msgspec.Struct, frozen=True, kw_only=True):
    """The size and the age at which an archive goes on in another object. Each object is an age file of its own."""

    most_bytes: float = math.inf
    open_seconds: float = math.inf
    suffix: bytes = b""
    """What an object's name ends with until the commit."""


class _Position(ctypes.Structure):
    """How far the open archive's encryption has come. It lies in shared memory, and passes from lane to lane."""

    _fields_ = (
        ("key", ctypes.c_ubyte * 32),
        ("objects", ctypes.c_int64),
        ("is_open", ctypes.c_bool),
        ("chunk_number", ctypes.c_int64),
        ("last_chunk_number", ctypes.c_double),  # Infinite if objects may have any size.
        ("ends_at", ctypes.c_double),
        ("held_bytes", ctypes.c_int64),
    )


class _ArchiveToEncrypt(msgspec.Struct):
    name: str = ""
    mode: int = 0


class EncryptedSplice:
    """What the sinks of one stream share, and change only in their turns. Make it before the fork."""

    def __init__(self, splice: Splice, backup: EncryptedBackup, rules: ObjectRules) -> None:
        self.splice = splice
        self.backup = backup
        self.rules = rules
        self.archive = SharedValue(_ArchiveToEncrypt())
        self.position = _Position.from_buffer(anonymous_shared_memory(ctypes.sizeof(_Position)))
        self.held = anonymous_shared_memory(CHUNK_BYTES * (1 if splice.has_several_lanes else LONE_LANE_CHUNKS))
        """What is not encrypted yet. A chunk waits here until a further byte shows that it is not the last."""


class EncryptSink(SpliceSink):
    """Encrypts straight into the slots. A chunk's number is taken in a turn, and so is never used twice.

    The manifest stays out of the stream, and is held for the commit.
    """

    def __init__(self, stream: EncryptedSplice, context: Context) -> None:
        super().__init__(stream.splice, context)
        self._stream = stream
        self._position = stream.position
        self._payload = Payload(bytes(self._position.key))
        self._unencrypted: list[tuple[partial[None], Room]] = []
        self._held_milestone: Milestone | None = None
        self._is_manifest = False

    def open(self, entry: Entry) -> None:
        self._is_manifest = entry.path == MANIFEST_NAME
        if not self._is_manifest:
            self._stream.archive.set(_ArchiveToEncrypt(entry.path.decode() + AGE, entry.mode))
            self._position.objects = 0
            self._begin_object()

    def write(self, pieces: list[memoryview]) -> None:
        if self._is_manifest:
            with naming_temporary_folder():
                self._stream.backup.manifest.writelines(pieces)
                self._stream.backup.manifest.flush()
        elif gather_cached_crc32c and type(pieces) is PiecesToSum and max(map(len, pieces), default=0) <= CHUNK_BYTES:
            self._write_and_sum(pieces)
        else:
            self._write_any(pieces)

    def flush(self) -> None:
        for encrypt, room in self._unencrypted:
            encrypt(room.area)
            self._outbox.filled(room)
        self._unencrypted.clear()
        super().flush()

    def close(self) -> None:
        if not self._is_manifest:
            self._end_with_held()

    def milestone(self, milestone: Milestone) -> None:
        self._held_milestone = milestone

    def pause(self) -> None:
        """End an object that has reached its age, so that a quiet source does not keep an upload open for ever."""
        if self._position.held_bytes and time.monotonic() > self._position.ends_at:
            self._end_with_held()

    def _end_object_here(self) -> None:
        if self._position.held_bytes:
            self._end_with_held()

    def _write_and_sum(self, pieces: PiecesToSum) -> None:
        """Gather small pieces, as a server sends them, into chunks. That copy computes their CRC32C on the way."""
        assert gather_cached_crc32c
        position, held = self._position, self._stream.held
        position.held_bytes, rest, crc = gather_cached_crc32c(held, position.held_bytes, pieces, pieces.crc_before)
        while rest:
            self._encrypt_held(held)
            position.held_bytes, rest, crc = gather_cached_crc32c(held, 0, rest, crc)
        pieces.crc_after = crc

    def _write_any(self, pieces: list[memoryview]) -> None:
        position, held = self._position, self._stream.held
        while pieces:
            if not position.held_bytes and len(first := pieces[0]) > CHUNK_BYTES:
                count = (len(first) - 1) // CHUNK_BYTES * CHUNK_BYTES
                self._add_chunks(first[:count], may_wait=self._splice.has_several_lanes)
                pieces = [first[count:], *pieces[1:]]
            # Of a large piece, only enough is copied to fill up a chunk. The rest is encrypted from where it lies.
            room = held[: round_up(position.held_bytes, CHUNK_BYTES)] if len(pieces[0]) > CHUNK_BYTES else held
            position.held_bytes, pieces = gather_cached(room, position.held_bytes, pieces)
            if pieces:
                self._encrypt_held(room)

    def _encrypt_held(self, chunks: memoryview) -> None:
        self._add_chunks(chunks, may_wait=False)
        self._position.held_bytes = 0
        self._pass_milestone()

    def _add_chunks(self, chunks: memoryview, *, may_wait: bool) -> None:
        """Add full chunks that more bytes will follow. If they `may_wait`, they stay as they are until `flush`."""
        position = self._position
        while chunks:
            if not position.is_open:
                self._begin_object()
            self._open_slot()
            fitting = (self._splice.slot_bytes - self._outbox.used_bytes) // STORED_CHUNK_BYTES
            before_last = position.last_chunk_number - position.chunk_number
            if not before_last or time.monotonic() > position.ends_at:
                self._end_object(chunks[:CHUNK_BYTES])
                count = 1
            elif count := int(min(len(chunks) // CHUNK_BYTES, fitting, before_last)):
                self._add_run(chunks[: count * CHUNK_BYTES], may_wait=may_wait)
            else:
                # This chunk lies in two slots.
                self._add_chunk(chunks[:CHUNK_BYTES], is_last=False)
                count = 1
            chunks = chunks[count * CHUNK_BYTES :]

    def _add_run(self, chunks: memoryview, *, may_wait: bool) -> None:
        """Reserve room for chunks that all fit in the open slot. Encrypt into it now, or if they `may_wait`, later."""
        count = len(chunks) // CHUNK_BYTES
        encrypt = partial(self._cipher().encrypt_into, self._position.chunk_number, chunks)
        self._position.chunk_number += count
        room = self._reserve(count * STORED_CHUNK_BYTES)
        if may_wait:
            self._unencrypted.append((encrypt, room))
        else:
            encrypt(room.area)
            self._outbox.filled(room)

    def _add_chunk(self, chunk: memoryview, *, is_last: bool) -> None:
        stored = self._cipher().encrypt(self._position.chunk_number, chunk, is_last=is_last)
        self._position.chunk_number += 1
        super().write([memoryview(stored)])

    def _begin_object(self) -> None:
        position, archive, rules = self._position, self._stream.archive.get(), self._stream.rules
        name = part_name(archive.name, position.objects)
        header, self._payload = self._stream.backup.new_object(name)
        position.key[:] = self._payload.key
        position.objects += 1
        position.is_open, position.chunk_number = True, 0
        chunks = (rules.most_bytes - len(header)) / STORED_CHUNK_BYTES
        position.last_chunk_number = math.floor(chunks) - 1 if chunks < math.inf else chunks
        position.ends_at = time.monotonic() + rules.open_seconds
        super().open(Entry(MAIN, Kind.FILE, name.encode() + rules.suffix, UNKNOWN_SIZE, archive.mode))
        super().write([memoryview(header)])

    def _end_with_held(self) -> None:
        """Encrypt all the bytes that are held back, and end the object with them."""
        position = self._position
        held = self._stream.held[: position.held_bytes]
        count = max(0, len(held) - 1) // CHUNK_BYTES * CHUNK_BYTES
        self._add_chunks(held[:count], may_wait=False)
        if held and not position.is_open:
            self._begin_object()
        if position.is_open:
            self._end_object(held[count:], has_all=True)
        position.held_bytes = 0

    def _end_object(self, last_chunk: memoryview, *, has_all: bool = False) -> None:
        """End the open object with this chunk. `has_all` means that no byte is held back for a later object."""
        self._add_chunk(last_chunk, is_last=True)
        if has_all:
            self._pass_milestone()
        super().close()
        self._position.is_open = False

    def _pass_milestone(self) -> None:
        """Call this when all that came before the milestone has its room in the stream."""
        if self._held_milestone:
            super().milestone(self._held_milestone)
            self._held_milestone = None

    def _cipher(self) -> Payload:
        """The cipher of the open object, which another lane may have begun."""
        if (key := bytes(self._position.key)) != self._payload.key:
            self._payload = Payload(key)
        return self._payload
