"""Whether a copy would archive, and the question that its user must then answer."""

import msgspec

from bbpipe.pgformats.settings import Configuration, is_true
from bbpipe.pipeline.errors import Choice, Problem

ROLE_NEEDED = "role-needed"
_ANSWERS = {
    "target.replace": "take over from the source, which is gone for good",
    "target.no_archive": "have a separate server, as for tests, that leaves the source alone",
    "target.standby": "have a standby",
}


class SourceArchive(msgspec.Struct, frozen=True, kw_only=True):
    """How a running source archives its WAL."""

    restore_command: str | None
    """The command that reads the archive, if that is bbpipe's."""
    lacks_identity: bool = False
    """Whether the archive may be encrypted, and that command has nothing to decrypt it with."""


def is_archiving(mode: str) -> bool:
    """`mode` is a value of archive_mode."""
    return mode.lower() == "always" or is_true(mode)


def would_archive(configuration: Configuration) -> bool | None:
    """None if a file that could say so cannot be read."""
    if is_archiving(configuration.value("archive_mode")):
        return True
    return None if configuration.is_partial else False


def role_question(*, is_certain: bool) -> Problem:
    cause = "the source archives its WAL, and so would this copy"
    if not is_certain:
        cause = "the backup does not show whether its server archives WAL, so this copy may do so too"
    return Problem(
        f"{cause}: say what the copy is for",
        "two primaries that write into one archive ruin it, and one that replaces its source must go on archiving",
        ROLE_NEEDED,
        choices=[Choice(outcome, {setting: "true"}) for setting, outcome in _ANSWERS.items()],
    )
