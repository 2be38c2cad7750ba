"""The rules of retention, and the words in which `expire` and `list` say why a backup stays."""

from enum import IntEnum
from typing import Annotated

import msgspec
from msgspec.structs import replace

from bbpipe.repository.periods import Period

_Count = Annotated[int, msgspec.Meta(ge=0)]


class RetentionRules(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What stays of each series: all that any one rule asks for. None is a rule that nobody has spoken of."""

    keep: _Count | None = None
    keep_days: Annotated[float, msgspec.Meta(gt=0, le=100_000)] | None = None
    keep_weekly: _Count | None = None
    keep_monthly: _Count | None = None
    keep_yearly: _Count | None = None

    @property
    def calendar(self) -> dict[Period, int]:
        """The calendar rules that are in force."""
        return {period: count for period in Period if (count := getattr(self, f"keep_{period}"))}

    @property
    def is_empty(self) -> bool:
        return not (self.keep or self.keep_days or self.calendar)

    def unspoken_of(self, earlier: "RetentionRules") -> dict[str, int]:
        """The calendar rules that were in force earlier, and that these neither repeat nor change, by their keys."""
        counts = {f"keep_{period}": count for period, count in earlier.calendar.items()}
        return {key: count for key, count in counts.items() if getattr(self, key) is None}

    def after(self, earlier: "RetentionRules") -> "RetentionRules":
        """What holds in a place that was last expired by `earlier`. A calendar rule ends only if it is set to 0."""
        return earlier if self == NO_RULES else replace(self, **self.unspoken_of(earlier))


NO_RULES = RetentionRules()


class WalNeed(IntEnum):
    """How much archived WAL a backup keeps."""

    NONE = 0
    OWN = 1
    """That from its start to its end."""
    AS_SO_FAR = 2
    """All since its start, unless an earlier `expire` has given that up."""
    ALL = 3


class Keep(msgspec.Struct, frozen=True):
    """One reason why a backup stays."""

    rule: str
    """A word for programs, and for a table. docs/retention.md lists them."""
    reason: str
    wal: WalNeed = WalNeed.AS_SO_FAR
    until_seconds: float | None = None
    """The reason holds at least until then. None if no date tells when it ends."""
    period: str | None = None
    """The week, month or year that the backup stands for."""


def kept_until(keeps: list[Keep]) -> float | None:
    return max((each.until_seconds for each in keeps if each.until_seconds), default=None)
