"""The journal's format, and the state that its items add up to."""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice

import msgspec

from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.repository.record import Witness
from bbpipe.workdir.kept import HighWater, KeptFile, KeptFiles

MAGIC, VERSION = b"bbpipe journal ", 3
HEADER = MAGIC + b"%d\n" % VERSION
KNOWN_HEADERS = (MAGIC + b"1\n", HEADER)
"""Version 1 lacks `DeltaBegun`, `Witnessed`, and the last two fields of `Origin`."""
MAX_JOURNALED_SUMMARIES = 64
MAX_ITEM_BYTES = 64 << 20
FILES_PER_ITEM = 4096
_FRAME = struct.Struct("<I4s4s")
_NOT_ZERO = re.compile(rb"[^\0]")


class _Item(msgspec.Struct, frozen=True, array_like=True):
    pass


class Origin(_Item, frozen=True, tag="origin"):
    """What the directory is becoming a copy of."""

    system_id: int = 0
    has_page_checksums: bool = False
    has_own_configuration: bool = False
    """Whether the directory keeps its configuration and its other files, as in a refresh."""
    backups: tuple[str, ...] = ()
    """For a restore, the checksum of each manifest."""
    major: int = 0
    """The cluster's major version, or 0 if it is not known."""
    has_source_sizes: bool = False
    """For a refresh: the size of each kept file has been held against the source's."""


class SlotNamed(_Item, frozen=True, tag="slot"):
    """A replication slot that bbpipe has made, or is about to."""

    name: str


class Places(_Item, frozen=True, tag="places"):
    """Where the copy's parts are."""

    roots: dict[int, bytes]
    made: list[bytes]
    """The directories among and above the roots that bbpipe made, or is about to make."""
    mount_points: list[bytes]
    """The directories in the data directory that were there before bbpipe came."""


class Other(_Item, frozen=True, tag="other"):
    """Something that bbpipe is about to write, and that PostgreSQL itself would not have made."""

    path: bytes


class Baseline(_Item, frozen=True, tag="baseline"):
    """Every kept file is at least this new. The first such item holds for as long as any file is kept."""

    point: WalPoint


class Kept(_Item, frozen=True, tag="kept"):
    """These files are finished and durable."""

    high_water: HighWater | None
    files: list[KeptFile]


class Dropped(_Item, frozen=True, tag="dropped"):
    """The file no longer counts as kept."""

    path: bytes


class TaskDone(_Item, frozen=True, tag="task"):
    """A task of a restore's full backup is done: all its files were checked, and those that are needed are kept."""

    key: bytes
    paths: list[bytes]


class Witnessed(_Item, frozen=True, tag="witnessed"):
    """The witness of the latest server that is known to have all the kept files in its past."""

    witness: Witness


class DeltaBegun(_Item, frozen=True, tag="delta"):
    """The user has asked for a delta. Its files are never listed, since every run compares them anew."""

    wal_aside: bytes = b""
    """The folder in pg_wal into which the directory's own WAL has yet to be moved, if any."""


JournalItem = Origin | SlotNamed | Places | Other | Baseline | Kept | Dropped | TaskDone | Witnessed | DeltaBegun
_decode = msgspec.msgpack.Decoder(JournalItem).decode


def encode(item: JournalItem) -> bytes:
    return framed(msgspec.msgpack.encode(item))


def framed(body: bytes) -> bytes:
    length_digest = digest_of("crc32c", len(body).to_bytes(4, "little"))
    return _FRAME.pack(len(body), length_digest, digest_of("crc32c", body)) + body


def decode(data: bytes) -> Iterator[JournalItem]:
    """A last item that a crash cut short is left out. Any other damage raises FormatError."""
    if not data.startswith(KNOWN_HEADERS):
        if any(header.startswith(data.rstrip(b"\0")) for header in KNOWN_HEADERS):
            return
        raise FormatError("it is not a journal of this release's format")
    position = len(HEADER)
    while position + _FRAME.size <= len(data) and _NOT_ZERO.search(data, position):
        length, length_digest, digest = _FRAME.unpack_from(data, position)
        if digest_of("crc32c", data[position : position + 4]) != length_digest or length > MAX_ITEM_BYTES:
            raise FormatError(f"the length at byte {position} is damaged")
        body = data[position + _FRAME.size : position + _FRAME.size + length]
        if len(body) < length:
            return
        try:
            if digest_of("crc32c", body) != digest:
                raise ValueError
            yield _decode(body)
        except (ValueError, msgspec.DecodeError):
            raise FormatError(f"the item at byte {position} is damaged") from None
        position += _FRAME.size + length


def kept_items(high_water: HighWater | None, files: Iterable[KeptFile]) -> Iterator[JournalItem]:
    remaining = iter(files)
    while batch := list(islice(remaining, FILES_PER_ITEM)):
        yield Kept(high_water, batch)


@dataclass
class State:
    """What a journal's items add up to. The item types above say what each field means."""

    origin: Origin | None = None
    delta: DeltaBegun | None = None
    slot: str | None = None
    roots: dict[int, bytes] = field(default_factory=dict)
    made: list[bytes] = field(default_factory=list)
    mount_points: list[bytes] = field(default_factory=list)
    others: set[bytes] = field(default_factory=set)
    baseline: WalPoint | None = None
    witness: Witness | None = None
    kept: KeptFiles = field(default_factory=KeptFiles)
    tasks: dict[bytes, bytes] = field(default_factory=dict)
    """The paths of each finished task, by its key. `paths_of_task` unpacks them."""

    def apply(self, item: JournalItem) -> None:
        match item:
            case Origin():
                self.origin = item
            case DeltaBegun():
                self.delta = item
            case SlotNamed(name):
                self.slot = name
            case Places(roots, made, mount_points):
                self.mount_points += mount_points
                self.roots |= roots
                self.made = list(dict.fromkeys(self.made + made))
            case Other(path):
                self.others.add(path)
            case Baseline(point):
                self.baseline = self.baseline or point
            case Kept(high_water, files):
                for file in files:
                    self.kept.add(file, high_water)
            case Dropped(path):
                self.kept.drop(path)
            case TaskDone(key, paths):
                self.tasks[key] = zlib.compress(msgspec.msgpack.encode(paths), level=1)
            case Witnessed(witness):
                # After a failover, the newest summaries may be of WAL that has died.
                known = {*(self.witness.summaries if self.witness else ()), *witness.summaries}
                summaries = sorted(known, key=lambda each: each.end_lsn)[-MAX_JOURNALED_SUMMARIES:]
                self.witness = msgspec.structs.replace(witness, summaries=tuple(summaries))

    def forget_files(self) -> None:
        self.baseline, self.kept, self.tasks = None, KeptFiles(), {}
        self.witness = None

    def paths_of_task(self, key: bytes) -> list[bytes] | None:
        """The files that the task held, or None if it has not been finished."""
        packed = self.tasks.get(key)
        return None if packed is None else msgspec.msgpack.decode(zlib.decompress(packed), type=list[bytes])

    @property
    def has_own_configuration(self) -> bool:
        return bool(self.origin and self.origin.has_own_configuration)

    @property
    def is_users(self) -> bool:
        """Whether the user had the directory before bbpipe came to change it, so that no failure may remove it."""
        return self.has_own_configuration or self.delta is not None

    @property
    def high_water(self) -> WalPoint | None:
        points = (each.point for each in self.kept.high_waters if each)
        return max(points, key=lambda point: point.lsn, default=None)

    def items(self) -> Iterator[JournalItem]:
        """Items that add up to this state, without those that later ones have undone."""
        if self.origin:
            yield self.origin
        if self.delta:
            yield self.delta
        if self.slot:
            yield SlotNamed(self.slot)
        yield Places(self.roots, self.made, self.mount_points)
        yield from map(Other, self.others)
        if self.baseline and self.kept:
            yield Baseline(self.baseline)
        if self.witness:
            yield Witnessed(self.witness)
        for high_water, run in groupby(self.kept.with_high_waters(), key=lambda pair: pair[1]):
            yield from kept_items(high_water, (file for file, _ in run))
        yield from (TaskDone(key, self.paths_of_task(key) or []) for key in self.tasks)
