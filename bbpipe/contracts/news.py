"""What a source, or a filter, tells the sinks after it besides the files themselves.

News keeps its place among the files, and never leaves the process. A sink passes on what it has no use for.
What other stages need to know is a fact instead (see facts.py).
"""

from collections.abc import Sequence

import msgspec

from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestSummary
from bbpipe.pipeline.reads import Piece

MAX_TASK_FILES = 100_000
"""The journal's item for a task with more would be too large, so a resumed restore reads such a task again."""


class News(msgspec.Struct, frozen=True):
    pass


class Distrust(News, frozen=True):
    """The server has warned of a damaged page. The warning may be about a file that is yet to come."""


class CutShort(News, frozen=True):
    """The rest of the open file cannot be read. Zeros follow in its place, and then it is closed."""


class ManifestEnded(News, frozen=True):
    """The manifest has passed, and matches its own checksum."""

    summary: ManifestSummary


class NeededWal(News, frozen=True):
    """The WAL that recovery of this backup needs. A later one replaces an earlier one."""

    ranges: Sequence[WalRange]


class ObjectIsDue(News, frozen=True):
    """All of the open archive so far is to become durable. So in a remote store, it goes on in another object."""


class BackupPassed(News, frozen=True):
    """This reader has given all of its share of the present backup."""


class Upcoming(News, frozen=True):
    """These ranges of files are likely to come next, in this order, after those that were foretold before."""

    pieces: Sequence[Piece]
    """Each has the name that a manifest gives its file."""


class TaskEnded(News, frozen=True):
    """All files of one of a stored backup's tasks have passed."""

    key: bytes
    paths: Sequence[bytes] | None = None
    """The task's files, or None if no journal needs them, one cannot be kept, or there are over `MAX_TASK_FILES`.

    `VerifyAtOnce` fills them in, since it still sees those that later filters drop.
    """
