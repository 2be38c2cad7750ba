"""A model of the place's WAL archive, made from what PostgreSQL was told is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from histories.server import Moment


@dataclass
class Archive:
    is_pushed: bool = False
    """Whether the servers have an archive_command. If not, the service runs now and then, or all the time."""
    is_streamed: bool = False
    """Whether the service runs all the time."""
    mode: str = "on"
    """The archive_mode of servers that have an archive_command."""
    expired_before_lsn: int = 0
    """Where the oldest backup that `expire` has kept begins. It is only noted where a witness needs it."""
    pasts: list[list[Moment]] = field(default_factory=list)
    """The past of the primary at each time that its WAL was offered to the archive."""
    taken: set[Moment] = field(default_factory=set)
    """The archive has acknowledged the WAL that leads to each of these from the moment before."""
    spoiled: set[Moment] = field(default_factory=set)
    """The WAL that leads to these may have been made unreadable since."""

    def end_in(self, past: Sequence[Moment]) -> int:
        """The position in that past up to which WAL has been archived, with or without gaps."""
        return max((position for position, moment in enumerate(past, 1) if moment in self.taken), default=0)

    def goes_on_from(self, past: Sequence[Moment], position: int) -> bool:
        """Whether nothing is missing between that position and the archive's end."""
        return all(each in self.taken and each not in self.spoiled for each in past[position : self.end_in(past)])
