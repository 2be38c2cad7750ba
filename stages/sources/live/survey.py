"""The first pass of a compared incremental backup, in which the lanes find the pages that the parent's chain has.

The second pass reads the other pages again, as it would those that the WAL summaries list. Each page is thus as the
server had it at some moment of the backup, which is all that recovery needs.
"""

import os
import tempfile
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import failing_to
from bbpipe.pipeline.messages import Fact
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.sharing import Mailbox
from bbpipe.pipeline.throttle import Throttle
from bbpipe.repository.chain_hashes import KnownFile
from bbpipe.server.changed_blocks import header_unless_whole
from bbpipe.stages.comparing.audit import Audited
from bbpipe.stages.comparing.comparison import PageComparison
from bbpipe.stages.deferred.spool import large_files_folder
from bbpipe.stages.sources.live.files import FileReader, KnownPages
from bbpipe.stages.sources.live.work import Division, Task, WorkItem, WorkList

TASK_BYTES = 16 * MIB
_OTHER, _SAME = b"\0", b"\1"


class SurveyListed(Fact, frozen=True):
    """The session has listed the files, and the lanes may compare them."""

    tasks: int


class Surveyed(msgspec.Struct, array_like=True):
    """A lane's report that it has compared the files of so many tasks."""

    tasks: int
    audited: Audited


class _Run(NamedTuple):
    file: KnownFile
    pages: KnownPages


class PageSurvey:
    """Make it before the fork. The session fills `work` with all files, and the lanes pick those that the chain has."""

    def __init__(self, comparison: PageComparison, throttle: Throttle) -> None:
        self.comparison = comparison
        self.work = WorkList(Division(task_bytes=TASK_BYTES, splits=True, splits_unaligned=False))
        self.reports: Mailbox[Surveyed] = Mailbox(Surveyed)
        self._throttle = throttle
        self._verdicts = tempfile.TemporaryFile(dir=large_files_folder())  # noqa: SIM115
        """A byte for each of the chain's pages. One that no lane has written counts as another page."""

    def compare(self, tasks: Iterator[Task], reader: FileReader, context: Context) -> None:
        """Do these tasks, in a lane, and report them to the session."""
        report, asked = Surveyed(0, Audited()), deque[_Run]()

        def wanted() -> Iterator[KnownPages]:
            for task in tasks:
                report.tasks += 1
                for run in self._runs(task):
                    asked.append(run)
                    yield run.pages

        for found in reader.compare(wanted(), self.comparison.chain.seed):
            file, pages = asked.popleft()
            verdicts = bytearray(_SAME * found.read_pages)
            for page in found.differing:
                verdicts[page.block - pages.blocks.start] = _OTHER[0]
            with failing_to("write to", large_files_folder()):
                os.pwrite(self._verdicts.fileno(), verdicts, file.first + pages.blocks.start)
            report.audited = report.audited.joined(self.comparison.examine(pages.path, file, found.differing))
            context.meter.add_bytes(found.read_pages * PAGE_BYTES)
            context.meter.add_payload_bytes(found.read_pages * PAGE_BYTES)
            context.meter.add_source_bytes(found.received_bytes)
            self._throttle.pace(found.received_bytes, context)
        self.reports.send(report, context)

    def narrowed_files(self) -> Iterator[WorkItem]:
        """Once all tasks are reported, each listed file as it is to be stored."""
        for batch in self.work.batches():
            for file in batch.files:
                if known := self.comparison.known(file.entry().manifest_path, file.size):
                    pages = file.size // PAGE_BYTES
                    verdicts = os.pread(self._verdicts.fileno(), known.pages, known.first).ljust(pages, _OTHER)
                    file.narrow_to(header_unless_whole(pages, list(_places_of(_OTHER, verdicts))))
                yield file

    def _runs(self, task: Task) -> Iterator[_Run]:
        for file in task.batch.files:
            path = file.entry().manifest_path
            if known := self.comparison.known(path, file.size):
                part = task.part or range(file.size)
                if blocks := range(part.start // PAGE_BYTES, min(known.pages, part.stop // PAGE_BYTES)):
                    yield _Run(known, KnownPages(path, blocks, self.comparison.chain.hashes(known, blocks)))


def _places_of(byte: bytes, data: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(byte, at + 1)) >= 0:
        yield at
