"""The stage that copies one lane's share of a running server's files."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from bbpipe.contracts.facts import BackupStarted, PagesChecked
from bbpipe.contracts.roles import Role
from bbpipe.contracts.sink import FileSink
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.messages import Fact
from bbpipe.pipeline.sharing import Mailbox
from bbpipe.pipeline.stage import Stage
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.sources.live.copier import Copier, CopySettings
from bbpipe.stages.sources.live.files import ClusterFiles, FileReader
from bbpipe.stages.sources.live.inventory import Copied
from bbpipe.stages.sources.live.pages import PageCheck
from bbpipe.stages.sources.live.survey import PageSurvey, SurveyListed
from bbpipe.stages.sources.live.work import Task, WorkList


class WorkListed(Fact, frozen=True):
    """The session has listed the files, and the lanes may take their tasks."""

    tasks: int


@dataclass(kw_only=True)
class ReadLane(Stage):
    """Takes the next free task until none is left, and tells the session what it has given its sink."""

    files: ClusterFiles
    settings: CopySettings
    results: Mailbox[Copied]
    survey: PageSurvey | None
    in_turns: bool
    sink: Chain
    role: Role = Role.READ

    def run(self, context: Context) -> None:
        reader, sink = self.files.lane_reader((self.number or 1) - 1, context), self.sink.build(context)
        if survey := self.survey:
            for tasks in _shares(survey.work, context.wait(SurveyListed).tasks, reader, sink, context):
                survey.compare(tasks, reader, context)
        listed = context.wait(WorkListed)
        pages = PageCheck(reader, context.wait(BackupStarted).lsn, context) if context.latest(PagesChecked) else None
        copier = Copier(self.settings, reader, sink, pages, context)
        for tasks in _shares(self.settings.work, listed.tasks, reader, sink, context):
            self._copy(copier, tasks, context)
        sink.finish()
        reader.close()

    def _copy(self, copier: Copier, tasks: Iterator[Task], context: Context) -> None:
        """The parts of one file are reported to the session in one message."""
        unsent: Copied | None = None
        for task, given in copier.copy(tasks, in_turns=self.in_turns):
            copied = Copied.of(task, given, is_spoiled=context.spoiled)
            if unsent and unsent.batch == copied.batch:
                unsent.add(copied)
                continue
            if unsent:
                self.results.send(unsent, context)
            unsent = copied
        if unsent:
            self.results.send(unsent, context)


def _shares(
    work: WorkList, count: int, reader: FileReader, sink: FileSink, context: Context
) -> Iterator[Iterator[Task]]:
    """Yield runs of tasks until all `count` are taken. A run ends when the reader wants no more for now."""

    def share() -> Iterator[Task]:
        while reader.takes_more() and (task := work.take_task()):
            yield task

    yield share()
    while work.has_more(count):
        # Other lanes may be waiting for a file that this one has begun.
        sink.pause()
        with context.timed(context.starved):
            time.sleep(TICK_SECONDS)
        yield share()
