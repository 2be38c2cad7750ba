"""One cluster's WAL archive, as objects in a store. No object is ever changed, and only a damaged one is replaced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from bbpipe.formats.age.header import MAGIC, AgeHeader
from bbpipe.formats.compression import compress_checked
from bbpipe.formats.frames import Method
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.wal import History, history_name, segment_name
from bbpipe.pgformats.wal.walk import Outline, Walk
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import BbpipeError, DamageError, IdentityError, RunError
from bbpipe.repository.encryption.keyring import NO_KEYS, Keyring
from bbpipe.repository.encryption.stamp import ObjectStamp, read_header
from bbpipe.repository.encryption.unencrypted import unencrypted_error
from bbpipe.repository.marker import mark
from bbpipe.repository.names import WAL_ARCHIVE_NAME
from bbpipe.repository.stores.base import AbsentError, ClosedError, Item, Store, Turn
from bbpipe.repository.wal.encrypted import check_encrypted, encrypt_object, history_text, readable_note
from bbpipe.repository.wal.names import MARKS_FOLDER, SEGMENT, STORED_SEGMENT, folder_of, spare_name, timeline_of
from bbpipe.repository.wal.note import (
    USUAL_NOTE_BYTES,
    Note,
    decode_note,
    decode_object,
    encode_object,
    measure_note,
    unpacked,
)

DAMAGE_HINT = "if a server still has that file in pg_wal, push it again"
UNREADABLE = (DamageError, ClosedError, AbsentError)
"""The errors that concern just one object: it is damaged, in a cold storage class, or has just expired."""
_MAX_LOOKS = 5
_ONLY_POINTS = b"p"
"""The content of the mark of a segment that does not set wal_level to minimal. A listing shows that by its size."""

Result = TypeVar("Result")


class StoredSegment(msgspec.Struct, frozen=True):
    name: str
    """The object's name."""
    segment: str
    length: int | None
    """How many bytes of WAL an unfinished segment has. None for a complete one."""
    item: Item

    @property
    def rank(self) -> float:
        """Orders the objects of one segment by how much of it they hold."""
        return float("inf") if self.length is None else self.length

    @property
    def timeline(self) -> int:
        return timeline_of(self.segment)


class StoredObject(msgspec.Struct, frozen=True):
    data: bytes
    note: Note
    """For an encrypted object, this is the readable note in its stamp."""
    header: AgeHeader | None


class WalArchive:
    """Reads and stores the objects of one cluster. Any thread may use it.

    A method that reads an object raises AbsentError if the object is not there, and DamageError if it is not sound.
    """

    def __init__(self, place: Store, system_id: int, keyring: Keyring = NO_KEYS) -> None:
        self.place = place
        self.keyring = keyring
        self.system_id = system_id
        self.store = place.child(WAL_ARCHIVE_NAME).child(str(system_id))
        self._made: set[str] = set()
        self._has_tried_marking = False
        self._histories: dict[int, History] = {}

    @classmethod
    def all_in(cls, place: Store, keyring: Keyring = NO_KEYS) -> list["WalArchive"]:
        names = _folder_names(place.child(WAL_ARCHIVE_NAME))
        return [cls(place, int(name), keyring) for name in names if name.isascii() and name.isdigit()]

    def folder_names(self) -> list[str]:
        return _folder_names(self.store)

    def items_in(self, folder: str, prefix: str = "") -> dict[str, Item]:
        try:
            return dict(sorted(self.store.child(folder).items(prefix).items()))
        except AbsentError:
            return {}

    def segments_in(self, folder: str, prefix: str = "") -> list[StoredSegment]:
        """The objects of a folder's segments, by segment and then by rank."""
        stored = [
            StoredSegment(name, match["segment"], int(match["length"], 16) if match["length"] else None, item)
            for name, item in self.items_in(folder, prefix).items()
            if (match := STORED_SEGMENT.fullmatch(name))
        ]
        return sorted(stored, key=lambda each: (each.segment, each.rank))

    def states_of(self, segment: str) -> list[StoredSegment]:
        """The objects that hold one segment, unfinished or complete. The fullest comes last."""
        return self.segments_in(folder_of(segment), segment)

    def from_fullest(self, segment: str, read: Callable[[str], Result]) -> Result | None:
        """Apply `read` to the name of the object that holds most of a segment, if there is one.

        An unfinished one is removed as soon as a longer one is stored, so this looks again if it has vanished.
        """
        for _ in range(_MAX_LOOKS):
            if not (states := self.states_of(segment)):
                break
            with suppress(AbsentError):
                return read(states[-1].name)
        # A listing can miss both the object that has just gone and the one that has just come.
        if states := self.states_of(segment):
            return read(states[-1].name)
        return None

    def marked_segments(self, *, may_be_minimal: bool = False) -> list[str]:
        marks = self.items_in(MARKS_FOLDER).items()
        return [name for name, item in marks if SEGMENT.fullmatch(name) and not (may_be_minimal and item.size)]

    def attempt(self, name: str, read: Callable[[str], Result]) -> Result | BbpipeError:
        return attempt(self.store.child(folder_of(name)), name, partial(read, name))

    def readable_note(self, name: str) -> Note | None:
        """An object's note, without a look at the rest. None if another program has encrypted the object."""
        with self.judging(name):
            return self._read_front(name)[0]

    def is_encrypted(self, name: str) -> bool:
        return self._get(name, len(MAGIC)) == MAGIC

    def recipients_of(self, name: str) -> tuple[str, ...]:
        """The recipients in an object's stamp. A plain object has none, nor has one that another program encrypted."""
        with self.judging(name):
            stamp = ObjectStamp.of(read_header(partial(self._get, name))) if self.is_encrypted(name) else None
        return stamp.recipients if stamp else ()

    def outline(self, name: str, stored_bytes: int | None = None) -> Outline:
        """Read a segment's outline from its note. Given the object's size, this also sees whether it was cut.

        An encrypted segment that no identity opens is no error here. Its outline `is_locked`.
        """
        with self.judging(name):
            note, header, start = self._read_front(name)
            if not note:
                return self.whole_outline(name)
            if stored_bytes not in (None, start + note.frame_bytes):
                raise FormatError(f"it has {stored_bytes} bytes, but was written with {start + note.frame_bytes}")
            outline = note.outline
            assert outline
            if not header:
                return replace(outline, is_refused=True) if self.keyring.refuses_plain else outline
            try:
                self.keyring.open(header, self.location_of(name))
                is_whole = not (outline.restore_points or outline.new_tablespaces or outline.has_unread_event)
                return outline if is_whole else self.whole_outline(name)
            except IdentityError:
                return replace(outline, is_locked=True)

    def whole_outline(self, name: str) -> Outline:
        """Read all of a segment, for an outline with nothing withheld. Raises IdentityError if no identity opens it."""
        outline = self.read(name)[0].outline
        assert outline
        if outline.has_unread_event:
            # Its writer could not read the start of the record that crosses into it.
            _, walk = self.walk(name)
            with suppress(AbsentError):
                before = self.whole_outline(segment_name(walk.first_timeline, outline.lsn - 1, outline.segment_bytes))
                return walk.outline(before, is_foreign=outline.is_foreign)
        return outline

    def require_key(self, outline: Outline) -> None:
        """Raise IdentityError unless that segment can be read."""
        if outline.is_locked:
            self.from_fullest(outline.name, self.whole_outline)

    def read_stored(self, name: str) -> StoredObject:
        """Read a whole object, and check it as far as that takes no identity."""
        data = self._get(name)
        with self.judging(name):
            if not data.startswith(MAGIC):
                return StoredObject(data, self._require_own(decode_object(data)[0], name), None)
            header = read_header(lambda count: data[:count])
            if note := readable_note(header):
                check_encrypted(note, header, data)
            else:
                note, _ = self._decrypt(name, header, data)
            return StoredObject(data, self._require_own(note, name), header)

    def read(self, name: str) -> tuple[Note, memoryview]:
        """An object's note, and its frame, checked but not unpacked. Raises IdentityError if no identity opens it."""
        return self.opened(name, self._get(name))

    def opened(self, name: str, data: bytes) -> tuple[Note, memoryview]:
        """As `read`, for an object whose bytes are at hand."""
        with self.judging(name):
            if data.startswith(MAGIC):
                note, frame = self._decrypt(name, read_header(lambda count: data[:count]), data)
            else:
                note, frame = decode_object(data)
            return self._require_own(note, name), frame

    def require_trusted(self, name: str, data: bytes) -> None:
        """Raise IdentityError for a segment in plain text, if the keyring refuses that."""
        if self.keyring.refuses_plain and not data.startswith(MAGIC) and STORED_SEGMENT.fullmatch(name):
            raise unencrypted_error(self.location_of(name))

    def content(self, name: str, *, is_only_compared: bool = False) -> Iterator[bytes]:
        """The file as the server had it. An unfinished segment is padded with zeros."""
        note, frame = self.opened(name, data := self._get(name))
        if not is_only_compared:
            self.require_trusted(name, data)
        del data
        with self.judging(name):
            yield from unpacked(note, frame)

    def walk(self, name: str) -> tuple[Outline, Walk]:
        """Read a segment, and check its records against its outline."""
        note, frame = self.read(name)
        assert note.outline
        with self.judging(name):
            content = memoryview(b"".join(unpacked(note, frame)))
            walk = Walk(note.outline.name, content[: note.outline.length])
            if not walk.holds(note.outline) or walk.is_complete != note.outline.is_complete:
                raise FormatError("its records are not those that were archived")
        return note.outline, walk

    def holds(self, name: str, lesser: Outline) -> bool:
        """Whether a segment has all the records of a shorter copy. Without an identity, only their notes can tell."""
        with suppress(IdentityError):
            return self.walk(name)[1].holds(lesser)
        fuller = self.outline(name)
        return fuller.has_unread_event or fuller.may_hold(lesser)

    def history(self, timeline: int) -> History | None:
        """The timeline's ancestry, or None if the archive lacks its history file. The first timeline needs none."""
        if timeline not in self._histories:
            name = history_name(timeline)
            try:
                with self.judging(name):
                    content = self._history_text(name) if timeline > 1 else b""
                    self._histories[timeline] = History.parse(timeline, content)
            except AbsentError:
                return None
        return self._histories[timeline]

    def note_for(self, name: str, frame: bytes, size: int, outline: Outline | None, digest: str | None = None) -> Note:
        return Note(
            name=name,
            system_id=self.system_id,
            size=size,
            frame_bytes=len(frame),
            frame_digest=xxh3_128_hexdigest(frame),
            outline=outline,
            digest=digest,
        )

    def put(self, note: Note, frame: bytes | memoryview, turn: Turn = nullcontext) -> bool:
        """Store an object unless its name is taken. Either way, the object of that name is durable on return."""
        return self.put_stored(note, self._encoded(note, frame), turn)

    def put_stored(self, note: Note, data: bytes, turn: Turn = nullcontext) -> bool:
        """Store the bytes of a whole object, as they are."""
        self._put_mark(note)
        is_new = self._put(folder_of(note.name), note.name, data, turn)
        self.note_stored(note.name)
        return is_new

    def replace(self, note: Note, frame: bytes) -> None:
        """Store an object in the place of a damaged one."""
        data = self._encoded(note, frame)
        self._put_mark(note)
        self.store.child(folder_of(note.name)).put(note.name, data)

    def put_spare(self, note: Note, frame: bytes) -> str | None:
        """Store an object beside the one of its name, and say where. None if that was done before."""
        name = spare_name(note.name, note.frame_digest)
        return self.location_of(name) if self._put(folder_of(name), name, self._encoded(note, frame)) else None

    def check_place(self) -> None:
        """Raise if this is not the place that its writer means."""

    def keys_to_write(self) -> Keyring:
        """The keys for the next object. This raises if nothing may be stored."""
        return self.keyring

    def note_stored(self, name: str) -> None:
        if not self._has_tried_marking:
            self._has_tried_marking = True
            # The archive alone shows that this is a place, so a marker that the store refuses must not hold up WAL.
            with suppress(RunError), self.place.hurried():
                mark(self.place)

    def make_durable(self, name: str) -> None:
        """Sync an object's folder. The process that stored the object may have been killed before it did so."""
        self.store.child(folder_of(name)).make()

    def remove(self, names: list[str]) -> None:
        """Remove objects that lie in one folder."""
        self.store.child(folder_of(names[0])).remove(names)

    def location_of(self, name: str) -> str:
        return f"{self.store.location}/{folder_of(name)}/{name}"

    @contextmanager
    def judging(self, name: str) -> Iterator[None]:
        """Report a FormatError in the block as damage to the object of that name."""
        try:
            yield
        except FormatError as error:
            raise DamageError(f"{self.location_of(name)} is damaged: {error}", DAMAGE_HINT) from None

    def _get(self, name: str, most_bytes: int | None = None) -> bytes:
        return self.store.child(folder_of(name)).get(name, most_bytes)

    def _read_front(self, name: str) -> tuple[Note | None, AgeHeader | None, int]:
        """An object's readable note, its age header if it has one, and the offset from which `frame_bytes` count."""
        start = self._get(name, USUAL_NOTE_BYTES)
        if start.startswith(MAGIC):
            header = read_header(partial(self._get, name), start)
            note, length = readable_note(header), header.length
        else:
            header, length = None, measure_note(start)
            note = decode_note(self._get(name, length) if length > len(start) else start)
        return note and self._require_own(note, name), header, length

    def _decrypt(self, name: str, header: AgeHeader, data: bytes) -> tuple[Note, memoryview]:
        # An object in another's place is damage, whoever can open it.
        if readable := readable_note(header):
            self._require_own(readable, name)
        try:
            payload = self.keyring.open(header, self.location_of(name))
        except IdentityError:
            if not (readable and readable.ancestry is not None and self.keyring.identities()):
                raise
            check_encrypted(readable, header, data)
            return self._history_anew(readable)
        plain = bytearray()
        for chunk in payload.decrypted([memoryview(data)[header.length :]]):
            plain += chunk
        return decode_object(bytes(plain))

    def _history_anew(self, readable: Note) -> tuple[Note, memoryview]:
        """Rebuild a history file from its readable note. Such files never expire, so they outlive their keys."""
        outlet.notice(f"no identity opens {readable.name}, so it is made anew from its readable note")
        text = history_text(readable.ancestry or {})
        frame = compress_checked(Method("zstd", 1), text)
        digest = xxh3_128_hexdigest(frame)
        note = replace(readable, size=len(text), frame_bytes=len(frame), frame_digest=digest, ancestry=None)
        return note, memoryview(frame)

    def _history_text(self, name: str) -> bytes:
        stored = self.read_stored(name)
        if stored.note.ancestry is not None:
            return history_text(stored.note.ancestry)
        return b"".join(unpacked(*self.opened(name, stored.data)))

    def _require_own(self, note: Note, name: str) -> Note:
        """Return the note, or raise FormatError if it was written for another cluster or another name."""
        if note.system_id != self.system_id:
            raise FormatError(f"it is of the cluster {note.system_id}")
        if note.name != name or (note.outline is None) != (STORED_SEGMENT.fullmatch(name) is None):
            raise FormatError(f"it holds {note.name[:60]}")
        return note

    def _encoded(self, note: Note, frame: bytes | memoryview) -> bytes:
        keys = self.keys_to_write()
        return encrypt_object(note, frame, keys) if keys.encrypts else encode_object(note, frame)

    def _put_mark(self, note: Note) -> None:
        if (outline := note.outline) and outline.needs_mark:
            # A longer state of an unfinished segment may yet set it, and the first mark stays.
            has_only_points = outline.is_complete and not (outline.minimal_lsns or outline.has_unread_event)
            self._put(MARKS_FOLDER, outline.name, _ONLY_POINTS if has_only_points else b"")

    def _put(self, folder: str, name: str, content: bytes, turn: Turn = nullcontext) -> bool:
        store = self.store.child(folder).in_turn(turn)
        if folder in self._made:
            # An expiry may have removed the folder since.
            with suppress(AbsentError):
                return store.put_if_absent(name, content)
        store.make()
        self._made.add(folder)
        return store.put_if_absent(name, content)


def attempt(store: Store, name: str, use: Callable[[], Result]) -> Result | BbpipeError:
    """Use one object, and return any trouble that is confined to it. Trouble with the whole store is raised."""
    try:
        return use()
    except (*UNREADABLE, IdentityError) as error:
        return error
    except RunError:
        store.items(name)
    # The store works. So either an outage has just ended, or this object fails by itself.
    try:
        with store.hurried():
            return use()
    except BbpipeError as error:
        return error


def _folder_names(store: Store) -> list[str]:
    try:
        folders = [*store.folders(), *store.linked_folders()]
    except AbsentError:
        return []
    return sorted(folder.location.rpartition("/")[2] for folder in folders)
