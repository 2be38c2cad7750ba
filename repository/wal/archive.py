"""One cluster's WAL archive, as objects in a store. No object is ever changed or replaced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec
from xxhash import xxh3_128_hexdigest

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.wal import History, history_name
from bbpipe.pgformats.wal_walk import Outline, Walk
from bbpipe.pipeline.errors import DamageError
from bbpipe.repository.names import WAL_ARCHIVE_NAME
from bbpipe.repository.stores.base import AbsentError, ClosedError, Item, Store
from bbpipe.repository.survey import MAX_DEPTH
from bbpipe.repository.wal.names import MARKS_FOLDER, SEGMENT, STORED_SEGMENT, folder_of
from bbpipe.repository.wal.note import (
    USUAL_NOTE_BYTES,
    Note,
    decode_note,
    decode_object,
    encode_object,
    measure_note,
    unpacked,
)

DAMAGE_HINT = "if a server still has that file in pg_wal, remove the damaged object, and push the file again"
_MAX_LOOKS = 5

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
        """Of a segment's objects, that with the highest rank holds most."""
        return float("inf") if self.length is None else self.length


class WalArchive:
    """Any thread may use it. What reads an object raises AbsentError if that is not there, or DamageError."""

    def __init__(self, place: Store, system_id: int) -> None:
        self.place = place
        self.system_id = system_id
        self.store = place.child(WAL_ARCHIVE_NAME).child(str(system_id))
        self._made: set[str] = set()
        self._histories: dict[int, History] = {}

    @classmethod
    def all_in(cls, place: Store) -> list["WalArchive"]:
        names = _folder_names(place.child(WAL_ARCHIVE_NAME))
        return [cls(place, int(name)) for name in names if name.isascii() and name.isdigit()]

    @classmethod
    def nearest(cls, store: Store, system_id: int) -> "WalArchive | None":
        """The cluster's archive in `store`, or else in a place that holds `store`."""
        for _ in range(MAX_DEPTH + 1):
            # The keys, or this user, may be allowed no further up.
            with suppress(ClosedError):
                if str(system_id) in _folder_names(store.child(WAL_ARCHIVE_NAME)):
                    return cls(store, system_id)
            store = store.parent()
        return None

    def folder_names(self) -> list[str]:
        return _folder_names(self.store)

    def items_in(self, folder: str, prefix: str = "") -> dict[str, Item]:
        try:
            items = self.store.child(folder).items(prefix.encode())
        except AbsentError:
            return {}
        return {name.decode(errors="replace"): item for name, item in sorted(items.items())}

    def segments_in(self, folder: str, prefix: str = "") -> list[StoredSegment]:
        """The objects of a folder's segments, by segment and then by rank."""
        stored = [
            StoredSegment(name, match["segment"], int(match["length"], 16) if match["length"] else None, item)
            for name, item in self.items_in(folder, prefix).items()
            if (match := STORED_SEGMENT.fullmatch(name))
        ]
        return sorted(stored, key=lambda each: (each.segment, each.rank))

    def states_of(self, segment: str) -> list[StoredSegment]:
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

    def marked_segments(self) -> list[str]:
        return list(filter(SEGMENT.fullmatch, self.items_in(MARKS_FOLDER)))

    def outline(self, name: str, stored_bytes: int | None = None) -> Outline:
        """Read a segment's outline from its note. Given the object's size, this also sees whether it was cut."""
        folder = self.store.child(folder_of(name))
        start = folder.get(name.encode(), USUAL_NOTE_BYTES)
        with self.judging(name):
            if (count := measure_note(start)) > len(start):
                start = folder.get(name.encode(), count)
            note = self._own(decode_note(start), name)
            if stored_bytes not in (None, count + note.frame_bytes):
                raise FormatError(f"it has {stored_bytes} bytes, but was written with {count + note.frame_bytes}")
        assert note.outline
        return note.outline

    def read(self, name: str) -> tuple[Note, memoryview]:
        """An object's note and its frame, which has been checked but not unpacked."""
        data = self.store.child(folder_of(name)).get(name.encode())
        with self.judging(name):
            note, frame = decode_object(data)
            return self._own(note, name), frame

    def content(self, name: str) -> Iterator[bytes]:
        """The file as the server had it. An unfinished segment is padded with zeros."""
        note, frame = self.read(name)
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

    def history(self, timeline: int) -> History | None:
        """The timeline's ancestry, or None if the archive lacks its history file. The first timeline needs none."""
        if timeline not in self._histories:
            name = history_name(timeline)
            try:
                with self.judging(name):
                    content = b"".join(self.content(name)) if timeline > 1 else b""
                    self._histories[timeline] = History.parse(timeline, content)
            except AbsentError:
                return None
        return self._histories[timeline]

    def put(self, name: str, frame: bytes, size: int, outline: Outline | None, digest: str | None = None) -> bool:
        """Store an object unless its name is taken. Either way, the object of that name is durable on return."""
        if outline and (outline.restore_points or outline.minimal_lsns):
            self._put(MARKS_FOLDER, outline.name, b"")
        note = Note(
            name=name,
            system_id=self.system_id,
            size=size,
            frame_bytes=len(frame),
            frame_digest=xxh3_128_hexdigest(frame),
            outline=outline,
            digest=digest,
        )
        return self._put(folder_of(name), name, encode_object(note, frame))

    def make_durable(self, name: str) -> None:
        """The process that stored an object may have been killed before its name was durable."""
        self.store.child(folder_of(name)).make()

    def remove(self, names: list[str]) -> None:
        """Remove objects that lie in one folder."""
        self.store.child(folder_of(names[0])).remove([name.encode() for name in names])

    def location_of(self, name: str) -> str:
        return f"{self.store.location}/{folder_of(name)}/{name}"

    @contextmanager
    def judging(self, name: str) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            raise DamageError(f"{self.location_of(name)} is damaged: {error}", DAMAGE_HINT) from None

    def _own(self, note: Note, name: str) -> Note:
        if note.system_id != self.system_id:
            raise FormatError(f"it is of the cluster {note.system_id}")
        if note.name != name or (note.outline is None) != (STORED_SEGMENT.fullmatch(name) is None):
            raise FormatError(f"it holds {note.name[:60]}")
        return note

    def _put(self, folder: str, name: str, content: bytes) -> bool:
        store = self.store.child(folder)
        if folder in self._made:
            # An expiry may have removed the folder since.
            with suppress(AbsentError):
                return store.put_if_absent(name.encode(), content)
        store.make()
        self._made.add(folder)
        return store.put_if_absent(name.encode(), content)


def _folder_names(store: Store) -> list[str]:
    try:
        folders = [*store.folders(), *store.linked_folders()]
    except AbsentError:
        return []
    return sorted(folder.location.rpartition("/")[2] for folder in folders)
