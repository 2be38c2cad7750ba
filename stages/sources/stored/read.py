"""The stage that reads stored backups."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from bbpipe.contracts.roles import Role
from bbpipe.contracts.sink import FileSink
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.stage import Stage
from bbpipe.pipeline.throttle import Throttle
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.sources.stored.intake import Intake


class Input(ABC):
    """What one reader reads: its share of a chain of backups, or a single archive."""

    def prepare(self, context: Context) -> None:  # noqa: B027
        """Refuse what can be seen to be wrong without reading it."""

    @abstractmethod
    def give(self, sink: FileSink, intake: Intake) -> None:
        """Give the sink all the files, without finishing it."""


@dataclass(kw_only=True)
class Read(Stage):
    input: Input
    throttle: Throttle
    sink: Chain
    role: Role = Role.READ

    def prepare(self, context: Context) -> None:
        self.input.prepare(context)

    def run(self, context: Context) -> None:
        sink = self.sink.build(context)
        self.input.give(sink, Intake(self.throttle, context))
        sink.finish()
