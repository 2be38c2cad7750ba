"""The stage that copies one lane's share of a running server's files."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from bbpipe.contracts.facts import BackupStarted, PagesChecked
from bbpipe.contracts.roles import Role
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.messages import Fact
from bbpipe.pipeline.sharing import Mailbox
from bbpipe.pipeline.stage import Stage
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.sources.live.copier import Copier, CopySettings
from bbpipe.stages.sources.live.files import ClusterFiles, FileReader
from bbpipe.stages.sources.live.inventory import Copied
from bbpipe.stages.sources.live.pages import PageCheck
from bbpipe.stages.sources.live.work import Task


class WorkListed(Fact, frozen=True):
    """The session has listed the files, and the lanes may take their tasks."""

    tasks: int


@dataclass(kw_only=True)
class ReadLane(Stage):
    """Takes the next free task until none is left, and tells the session what it has given its sink."""

    files: ClusterFiles
    settings: CopySettings
    results: Mailbox[Copied]
    in_turns: bool
    sink: Chain
    role: Role = Role.READ

    def run(self, context: Context) -> None:
        reader, sink = self.files.lane_reader((self.number or 1) - 1, context), self.sink.build(context)
        listed = context.wait(WorkListed)
        pages = PageCheck(reader, context.wait(BackupStarted).lsn, context) if context.latest(PagesChecked) else None
        copier = Copier(self.settings, reader, sink, pages, context)
        self._copy(copier, reader, context)
        while self.settings.work.has_more(listed.tasks):
            # Other lanes may be waiting for a file that this one has begun.
            sink.pause()
            with context.timed(context.starved):
                time.sleep(TICK_SECONDS)
            self._copy(copier, reader, context)
        sink.finish()
        reader.close()

    def _copy(self, copier: Copier, reader: FileReader, context: Context) -> None:
        """Copy tasks while the reader takes them. The parts of one file are reported to the session in one message."""
        unsent: Copied | None = None
        for task, given in copier.copy(self._tasks(reader), in_turns=self.in_turns):
            copied = Copied.of(task, given, is_spoiled=context.spoiled)
            if unsent and unsent.batch == copied.batch:
                unsent.add(copied)
                continue
            if unsent:
                self.results.send(unsent, context)
            unsent = copied
        if unsent:
            self.results.send(unsent, context)

    def _tasks(self, reader: FileReader) -> Iterator[Task]:
        while reader.takes_more() and (task := self.settings.work.take_task()):
            yield task
