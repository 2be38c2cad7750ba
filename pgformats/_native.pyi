"""The codecs' inner loops, in C."""

from typing_extensions import Buffer

def take_copy_data(
    view: memoryview, position: int, left_bytes: int, is_typed: bool, pieces: list[memoryview], /
) -> tuple[int, int]:
    """Append the payloads of the data messages in `view[position:]` to `pieces`, as views.

    The first `left_bytes` are the rest of a payload that began earlier. If `is_typed`, only sub-type "d" is data.
    It stops ahead of any other message, and of one that has no payload in the view. Return the new values of
    `position` and `left_bytes`.
    """

def tar_fields(header: bytes, /) -> tuple[bytes, bytes, bytes, int, int] | None:
    """The type flag, name, link target, size and mode, or None if the header's magic or checksum is wrong.

    A numeric field that holds no number gives -1.
    """

def tar_modified_seconds(header: bytes, /) -> int: ...

class WalLoop:
    """The loop of `wal.reader.Reader`, and where it stands. A zero means that there is no such thing yet."""

    state: int
    lsn: int
    """The next byte that it will look at."""
    end_lsn: int
    """Where the valid WAL ends: after the last record, the rest of one, or else the first page's header."""
    last_lsn: int
    """The start of the last whole record since the last fault that the loop has got over."""
    previous_lsn: int
    """What the first whole record gives as the start of the record before it."""
    count: int
    """How many whole records it has read."""
    fault_lsn: int
    fault_end_lsn: int
    system_id: int

    def __init__(self, lsn: int, timeline: int, segment_bytes: int, /) -> None: ...
    def read(
        self, data: bytes | memoryview, data_lsn: int, fates: bytes, overwrite_flags: bytes, /
    ) -> tuple[int, bytes, bytes, bytes]:
        """Go on in `data` until there is a reason to stop, and return what makes a `WalStretch`.

        Each kept record is three numbers of 64 bits, its LSN, its end and its length, and then its bytes.
        """

    def part(self) -> tuple[int, int, bytes, int, int]:
        """The fields of a `Part`, for the record that is open, or for the rest of one that has just been passed."""

def sample_tuples(data: Buffer, skipped_pages: int, tuples_of_a_page: int, /) -> list[tuple[int, bytes]]:
    """Some neighbouring tuples from each page that it looks at, each after its signature."""

def regroup(data: Buffer, shapes: bytes, signatures: bytes, pool: Buffer, form: Buffer, /) -> list[tuple[int, float]]:
    """Write the regrouped form of `data` into `form`. `pool` is memory to work in, and must be no larger.

    Give the end of each section, and for a column its entropy in bits a byte, or else -1. The sections are the
    directory, each stream, and each column that varies. There are none if the pool is too small, or if a tuple
    fits no shape.
    """

def ungroup(form: Buffer, form_bytes: int, content_bytes: int, /) -> bytes | None:
    """The content, or None if the form is damaged. This changes `form`, which needs 16 spare bytes at its end."""

def ungroups_to(form: Buffer, form_bytes: int, content: Buffer, /) -> bool:
    """Whether `ungroup` would give that content."""
