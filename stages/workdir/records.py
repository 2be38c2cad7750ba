"""The journal's format, and the state that its records add up to."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from bbpipe.pgformats.checksums import Algorithm, digest_of
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.repository.record import Witness

MAGIC, VERSION = b"bbpipe journal ", 2
HEADER = MAGIC + b"%d\n" % VERSION
KNOWN_HEADERS = (MAGIC + b"1\n", HEADER)
"""Version 1 lacks `Witnessed`, and the last two fields of `Origin`."""
MAX_JOURNALED_SUMMARIES = 64
MAX_RECORD_BYTES = 64 << 20
FILES_PER_RECORD = 4096
_FRAME = struct.Struct("<I4s4s")


class _Record(msgspec.Struct, frozen=True, array_like=True):
    pass


class Origin(_Record, frozen=True, tag="origin"):
    """What the directory is becoming a copy of."""

    system_id: int = 0
    has_page_checksums: bool = False
    is_refresh: bool = False
    backups: tuple[str, ...] = ()
    """For a restore, the checksum of each manifest."""
    major: int = 0
    """The cluster's major version, or 0 if it is not known."""
    has_source_sizes: bool = False
    """For a refresh: the size of each kept file has been held against the source's."""


class SlotNamed(_Record, frozen=True, tag="slot"):
    """A replication slot that bbpipe has made, or is about to."""

    name: str


class Places(_Record, frozen=True, tag="places"):
    """Where the copy's parts are."""

    roots: dict[int, bytes]
    made: list[bytes]
    """The directories among and above the roots that bbpipe made."""
    mount_points: list[bytes]
    """The directories in the data directory that were there before bbpipe came."""


class Other(_Record, frozen=True, tag="other"):
    """Something that bbpipe is about to write, and that PostgreSQL itself would not have made."""

    path: bytes


class Baseline(_Record, frozen=True, tag="baseline"):
    """Every kept file is at least this new. The first such record holds for as long as any file is kept."""

    point: WalPoint


class HighWater(msgspec.Struct, frozen=True, array_like=True):
    """No kept file is newer than this point, on the history whose earlier timelines ended at `forks`."""

    point: WalPoint
    forks: tuple[tuple[int, int], ...]


class KeptFile(msgspec.Struct, array_like=True, gc=False):
    path: bytes
    size: int
    algorithm: Algorithm = "none"
    digest: bytes = b""
    level: int = 0
    """For a restore, the last backup of the chain that has been applied to it."""


class Kept(_Record, frozen=True, tag="kept"):
    """These files are finished and durable."""

    high_water: HighWater | None
    files: list[KeptFile]


class Dropped(_Record, frozen=True, tag="dropped"):
    """That file no longer counts as kept."""

    path: bytes


class TaskDone(_Record, frozen=True, tag="task"):
    """All the files of that range of a restore's full backup were checked, and those that it needs are kept."""

    key: bytes
    paths: list[bytes]


class Witnessed(_Record, frozen=True, tag="witnessed"):
    """The witness of the latest server that is known to have all the kept files in its past."""

    witness: Witness


JournalRecord = Origin | SlotNamed | Places | Other | Baseline | Kept | Dropped | TaskDone | Witnessed
_decode = msgspec.msgpack.Decoder(JournalRecord).decode


def encode(record: JournalRecord) -> bytes:
    return framed(msgspec.msgpack.encode(record))


def framed(body: bytes) -> bytes:
    return (
        _FRAME.pack(len(body), digest_of("crc32c", len(body).to_bytes(4, "little")), digest_of("crc32c", body)) + body
    )


def decode(data: bytes) -> Iterator[JournalRecord]:
    """A last record that a crash cut short is left out. Any other damage raises FormatError."""
    if not data.startswith(KNOWN_HEADERS):
        if any(header.startswith(data.rstrip(b"\0")) for header in KNOWN_HEADERS):
            return
        raise FormatError("it is not a journal of this release's format")
    position, end = len(HEADER), len(data.rstrip(b"\0"))
    while position + _FRAME.size <= len(data) and position < end:
        length, length_digest, digest = _FRAME.unpack_from(data, position)
        if digest_of("crc32c", data[position : position + 4]) != length_digest or length > MAX_RECORD_BYTES:
            raise FormatError(f"the length at byte {position} is damaged")
        body = data[position + _FRAME.size : position + _FRAME.size + length]
        if len(body) < length:
            return
        try:
            if digest_of("crc32c", body) != digest:
                raise ValueError
            yield _decode(body)
        except (ValueError, msgspec.DecodeError):
            raise FormatError(f"the record at byte {position} is damaged") from None
        position += _FRAME.size + length


def kept_records(high_water: HighWater | None, files: Sequence[KeptFile]) -> Iterator[JournalRecord]:
    remaining = iter(files)
    while batch := list(islice(remaining, FILES_PER_RECORD)):
        yield Kept(high_water, batch)


@dataclass
class State:
    origin: Origin | None = None
    slot: str | None = None
    roots: dict[int, bytes] = field(default_factory=dict)
    made: list[bytes] = field(default_factory=list)
    mount_points: list[bytes] = field(default_factory=list)
    others: set[bytes] = field(default_factory=set)
    baseline: WalPoint | None = None
    witness: Witness | None = None
    kept: dict[bytes, KeptFile] = field(default_factory=dict)
    high_waters: dict[bytes, HighWater | None] = field(default_factory=dict)
    tasks: dict[bytes, list[bytes]] = field(default_factory=dict)

    def apply(self, record: JournalRecord) -> None:
        match record:
            case Origin():
                self.origin = record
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
                self.kept |= {file.path: file for file in files}
                self.high_waters |= {file.path: high_water for file in files}
            case Dropped(path):
                self.kept.pop(path, None)
                self.high_waters.pop(path, None)
            case TaskDone(key, paths):
                self.tasks[key] = paths
            case Witnessed(witness):
                # After a failover, the newest summaries may be of WAL that has died.
                known = {*(self.witness.summaries if self.witness else ()), *witness.summaries}
                summaries = sorted(known, key=lambda each: each.end_lsn)[-MAX_JOURNALED_SUMMARIES:]
                self.witness = msgspec.structs.replace(witness, summaries=tuple(summaries))

    def forget_files(self) -> None:
        self.baseline, self.kept, self.high_waters, self.tasks = None, {}, {}, {}
        self.witness = None

    @property
    def is_refresh(self) -> bool:
        return bool(self.origin and self.origin.is_refresh)

    @property
    def kept_bytes(self) -> int:
        return sum(file.size for file in self.kept.values())

    @property
    def high_water(self) -> WalPoint | None:
        points = (each.point for each in set(self.high_waters.values()) if each)
        return max(points, key=lambda point: point.lsn, default=None)

    def records(self) -> Iterator[JournalRecord]:
        """The fewest records that add up to this state."""
        if self.origin:
            yield self.origin
        if self.slot:
            yield SlotNamed(self.slot)
        yield Places(self.roots, self.made, self.mount_points)
        yield from map(Other, self.others)
        if self.baseline and self.kept:
            yield Baseline(self.baseline)
        if self.witness:
            yield Witnessed(self.witness)
        groups: dict[HighWater | None, list[KeptFile]] = {}
        for path, file in self.kept.items():
            groups.setdefault(self.high_waters[path], []).append(file)
        for high_water, files in groups.items():
            yield from kept_records(high_water, files)
        yield from (TaskDone(key, paths) for key, paths in self.tasks.items())
