"""A chain of filters and the sink at its end, as the planner hands it to a stage."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from bbpipe.contracts.sink import FileSink
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.ring import Ring
from bbpipe.stages.sinks.extents import ExtentSink
from bbpipe.stages.sinks.splice import Splice, SpliceSink

Link = Callable[[FileSink, Context], FileSink]
"""Makes one filter, given the sink after it. It is a filter's class, or a `partial` of that with its settings."""


class Chain(msgspec.Struct, frozen=True):
    """A recipe, which the planner writes before the fork. The stage calls `build` in its own process."""

    end: Callable[[Context], FileSink]
    links: tuple[Link, ...] = ()
    """In the order in which the files pass through them."""

    @classmethod
    def into(cls, rings: Sequence[Ring]) -> "Chain":
        """A chain that ends in these rings of extents, for one lane."""
        return cls(partial(ExtentSink, rings))

    @classmethod
    def spliced_into(cls, rings: Sequence[Ring], *, has_several_lanes: bool) -> "Chain":
        """A chain for archives, which any number of lanes may build."""
        return cls(partial(SpliceSink, Splice(rings, has_several_lanes=has_several_lanes)))

    def behind(self, *links: Link) -> "Chain":
        """The same chain, with these filters at its front."""
        return Chain(self.end, (*links, *self.links))

    def build(self, context: Context) -> FileSink:
        return stack(self.links, self.end(context), context)


def stack(links: Sequence[Link], onward: FileSink, context: Context) -> FileSink:
    """Put filters in front of a sink that exists already, and give the first of them."""
    for link in reversed(links):
        onward = link(onward, context)
    return onward
