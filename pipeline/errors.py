"""The errors that end a run, and their exit codes."""

import errno
import os
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto

import msgspec

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_DAMAGED = 3
EXIT_NO_IDENTITY = 4
EXIT_SIGNAL_BASE = 128
LIMITS_HINT = "check the limits on processes, open files and memory (ulimit -a, pids.max)"
SECRET_KEY = re.compile(r"AGE-SECRET-KEY-[\w-]{8,}", re.IGNORECASE)

flags_in_use: dict[str, str] = {}
"""The words for each setting that this process's user gives by a flag. Only a command fills it, before its work."""


def spell(setting: str, value: str | None = None) -> str:
    """Name a setting in a message as the reader knows it: by its flag, or else by its key in a config.

    That is not known while modules are imported, so the result cannot be kept in a constant.
    """
    if flag := flags_in_use.get(setting):
        return f"{flag} {value}" if value else flag
    return f'{setting} = "{value}"' if value else setting


def spell_set(setting: str, value: str | None = None) -> str:
    """Tell the reader to give that flag, or to set that key."""
    return f"{'give' if setting in flags_in_use else 'set'} {spell(setting, value)}"


class Worded(msgspec.Struct, frozen=True):
    """A struct with text for people.

    Bytes in its strings that are not UTF-8, as in a file name, become escapes. A private key that a user has put in the
    place of some other argument is left out.
    """

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if isinstance(value := getattr(self, name), str):
                msgspec.structs.force_setattr(self, name, _showable(value))
            elif isinstance(value, dict):
                shown = {key: _showable(each) if isinstance(each, str) else each for key, each in value.items()}
                msgspec.structs.force_setattr(self, name, shown)


def _showable(text: str) -> str:
    return SECRET_KEY.sub("(a private key)", encodable(text))


def encodable(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


class Choice(Worded, frozen=True):
    """One way on from a refusal."""

    outcome: str
    """What it gives, in words that can follow "to"."""
    settings: dict[str, str]
    """The settings to add to the job, such as {"target.timeline": "2"}."""
    command: str | None = None
    """The whole command line with those settings, if the job came from one."""


class Problem(Worded, frozen=True):
    """A cause, and the next step for whoever reads it."""

    message: str
    hint: str | None = None
    code: str | None = None
    """It is set, like the fields below, only for a finding."""
    facts: dict[str, str | int | None] = {}
    choices: list[Choice] = []

    def __hash__(self) -> int:
        return hash(self.message)


class Cause(Enum):
    """The kinds of failure that a client acts on. The client never sees an error's class, so this is sent instead."""

    OTHER = auto()
    TRANSIENT = auto()
    NOT_YET = auto()
    REDO = auto()
    NO_PASSWORD = auto()
    DAMAGED_PAGES = auto()


class BbpipeError(Exception):
    """An expected failure. It is shown as its problems, never as a traceback."""

    exit_code = EXIT_FAILED
    cause = Cause.OTHER

    def __init__(self, message: str, hint: str | None = None, *, more: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.problems = [Problem(message, hint), *more]

    @classmethod
    def raise_for(cls, problems: Sequence[Problem]) -> None:
        """Raise one error that lists all the problems, if there are any."""
        if problems:
            error = cls(problems[0].message, problems[0].hint)
            error.problems = list(problems)
            raise error


class RunError(BbpipeError):
    """The server, the network, the store or the host failed the run."""


class TransientError(RunError):
    """The same run may well succeed a little later."""

    cause = Cause.TRANSIENT


class NotYetError(TransientError):
    """The server was reached, but has not yet come as far as the run needs."""

    cause = Cause.NOT_YET


class RedoError(TransientError):
    """This attempt met something that it could not foresee. The next attempt will plan for it."""

    cause = Cause.REDO


class NoPasswordError(RunError):
    """The server asks for a password, and none was given."""

    cause = Cause.NO_PASSWORD


class UsageError(BbpipeError):
    """The command line or the config is wrong."""

    exit_code = EXIT_USAGE


class DamageError(BbpipeError):
    """The data is not what it should be."""

    exit_code = EXIT_DAMAGED


class DamagedPagesError(DamageError):
    """The server has found pages of its own that fail their checksums."""

    cause = Cause.DAMAGED_PAGES


class IdentityError(BbpipeError):
    """The data is encrypted, and no identity that opens it was given."""

    exit_code = EXIT_NO_IDENTITY


class Cancelled(BaseException):
    """Unwinds a stage because the run is ending for a reason that is reported elsewhere."""


_OS_HINTS = {
    errno.ENOSPC: "free some space there, or choose a larger filesystem",
    errno.EDQUOT: "raise the disk quota, or choose another filesystem",
    errno.EFBIG: "raise the file size limit (ulimit -f), or choose another filesystem",
    errno.EACCES: "check the owner and mode of that path, or run as a user who may use it",
    errno.EPERM: "check the owner and mode of that path, or run as a user who may use it",
    errno.EROFS: "mount the filesystem for writing, or choose another path",
    errno.EIO: "check the device and the kernel log (dmesg)",
    errno.EINVAL: 'if the filesystem cannot do direct I/O in units of 4 KiB, set io.direct = "off"',
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
    errno.ENFILE: "raise the system's limit on open files (fs.file-max)",
    errno.ENOMEM: "free some memory, or lower io.memory",
    errno.ENOENT: "check the path, and that nothing else is changing it",
    errno.EEXIST: "make sure that nothing else writes there, then run again",
}


def os_problem(action: str, path: str | bytes, error: OSError) -> Problem:
    """Describe a failed system call, as in "cannot write /a/b: No space left on device"."""
    return Problem(
        f"cannot {action} {os.fsdecode(path)}: {error.strerror or error}",
        _OS_HINTS.get(error.errno or 0, "check that path and its filesystem, then run again"),
    )


def os_failure(action: str, path: str | bytes, error: OSError, kind: type[BbpipeError] = RunError) -> BbpipeError:
    """The error to raise for a failed system call."""
    problem = os_problem(action, path, error)
    return kind(problem.message, problem.hint)


@contextmanager
def failing_to(action: str, path: str | bytes) -> Iterator[None]:
    """Report a system call that fails in the block. `path` is named unless the call names a file of its own."""
    try:
        yield
    except OSError as error:
        raise os_failure(action, error.filename or path, error) from None


def as_expected(error: Exception, where: str, debug: Callable[[str], None]) -> BbpipeError:
    """Turn any exception into the error to report. The traceback of an unexpected one goes only to `debug`."""
    if isinstance(error, BbpipeError):
        return error
    if isinstance(error, OSError):
        return os_failure("use", error.filename or f"the files of the {where}", error)
    if isinstance(error, MemoryError):
        return RunError(f"the {where} ran out of memory", "raise the memory limit, or lower io.memory")
    if isinstance(error, RuntimeError) and "new thread" in str(error):
        return RunError(f"the {where} cannot start a thread", LIMITS_HINT)
    debug("".join(traceback.format_exception(error)))
    return RunError(
        f"internal error in the {where}: {type(error).__name__}: {error}",
        "this is a bug in bbpipe; run again with -v, and report what it prints",
    )
