"""Finds the call of bbpipe-wal in an archive_command or a restore_command, and fills such a command in."""

import os
import re
import shlex
from collections.abc import Sequence

import msgspec

_OPERATORS = ("&&", "||", ";", "|", "&")
_WORD = re.compile(r"""&&|\|\||[;|&]|(?:[<>]&|'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^\s'"\\;|&])+""", re.DOTALL)
_REDIRECTION = re.compile(r"\d*(?:>>|[<>]&?)(.*)", re.DOTALL)
_FLAGS = ("--allow-plain", "--strict")
_SHARED_OPTIONS = ("-c", "--config", "--set")


class WalCall(msgspec.Struct, frozen=True):
    """Every word is as the command spells it, with its quotes, variables and doubled percent signs."""

    prefix: list[str]
    """What prepares the call, such as `envdir /etc/keys` or `. /etc/keys &&`."""
    place: str
    options: list[tuple[str, str]]
    """An option that takes no value has an empty one."""

    @property
    def location(self) -> str:
        """The place as bbpipe-wal gets it, unless it has variables, and without a slash at its end."""
        return _unquoted(self.place).rstrip("/") or "/"

    @property
    def may_encrypt(self) -> bool:
        """Whether it names recipients, or a config file that may."""
        return any(name in ("--encrypt-to", "-c", "--config") or "encryption." in value for name, value in self.options)

    def values_of(self, *names: str) -> list[str]:
        return [_unquoted(value) for name, value in self.options if name in names]

    def as_fetch(self, program: str, key_options: Sequence[str]) -> str:
        """The restore_command for the same place, with the same settings."""
        words = [*self.prefix, _quoted(program), "fetch", self.place, "%f", "%p"]
        words += (f"{name} {value}" for name, value in self.options if name in _SHARED_OPTIONS)
        return " ".join([*words, *map(_quoted, key_options)])


def find_wal_call(command: str, action: str) -> WalCall | None:
    """None unless the command plainly runs `bbpipe-wal ACTION`, on a place that means the same to another server."""
    words = _WORD.findall(command)
    for index, word in enumerate(words[:-1]):
        if os.path.basename(word.strip("'\"")) == "bbpipe-wal" and words[index + 1] == action:
            operands, options = _arguments(words[index + 2 :])
            if len(operands) > 1 and re.match(r"""['"]?(?:[/$~]|\w+://)""", operands[0]):
                return WalCall(_preparation(words[:index]), operands[0], options)
    return None


def filled_in(command: str, name: str, path: str) -> str:
    """The command as the server would run it for that file."""
    return re.sub("%([fp%])", lambda match: {"f": name, "p": path, "%": "%"}[match[1]], command)


def _arguments(words: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """The operands and the options, up to the end of the simple command."""
    operands, options, rest = [], [], iter(words)
    for word in rest:
        if word in _OPERATORS:
            break
        if redirection := _REDIRECTION.fullmatch(word):
            if not redirection[1]:
                next(rest, None)
        elif option := re.fullmatch(r"""(['"]?)(--[\w-]+|-c)=?(.*)""", word, re.DOTALL):
            quote, name, value = option.groups()
            if name in _FLAGS:
                options.append((name, ""))
            else:
                options.append((name, next(rest, "''") if value == quote else quote + value))
        else:
            operands.append(word)
    return operands, options


def _preparation(words: list[str]) -> list[str]:
    """A command that handles the WAL file is part of the archiving. It is left out, with all that comes before it."""
    start, handles_file = 0, False
    for index, word in enumerate(words):
        handles_file = handles_file or bool(re.search("%[pf]", word.replace("%%", "")))
        if word in _OPERATORS and handles_file:
            start, handles_file = index + 1, False
    return [] if handles_file else words[start:]


def _unquoted(word: str) -> str:
    return "".join(shlex.split(word.replace("%%", "%")))


def _quoted(word: str) -> str:
    return shlex.quote(word).replace("%", "%%")
