"""Spells a way on from a refusal as a whole command: the user's own, with a few flags changed."""

import argparse
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from bbpipe.commands.flags import FLAGS, key_of
from bbpipe.pipeline.errors import Problem

_NEGATIONS = {"target.inclusive": "--target-exclusive", "source.wal_archive": "--no-wal-archive"}
_STOP_SWITCHES = ("--target-latest", "--target-exclusive", "--no-wal-archive")
_STOP_FLAGS = ("--target-time", "--target-lsn", "--target-name", "--target-xid")
_ARCHIVE_FLAGS = ("--target-timeline", "--target-action")
_NEW_STOPS = {"target.lsn", "target.latest"}
_MAY_BE_SECRET = re.compile(r"password|passphrase|://[^/]*@|sig=", re.IGNORECASE)


def with_commands(problems: list[Problem], options: argparse.Namespace) -> list[Problem]:
    return [
        replace(each, choices=[replace(one, command=command_with(options, one.settings)) for one in each.choices])
        for each in problems
    ]


def command_with(options: argparse.Namespace, settings: Mapping[str, str]) -> str:
    """A word that may hold a password is not repeated. The command has DSN in its place."""
    words, settings = sys.argv[1:], dict(settings)
    if "source.wal_archive" in settings:
        words = list(_without(words, (*_STOP_FLAGS, *_ARCHIVE_FLAGS)))
    elif settings.keys() & _NEW_STOPS:
        words = list(_without(words, _STOP_FLAGS))
    named = getattr(options, "locations", None) or [getattr(options, "location", None)]
    if "source.path" in settings and len(named) == 1 and named[0] in words[1:]:
        words[words.index(named[0], 1)] = settings.pop("source.path")
    for name, value in settings.items():
        flag = (_NEGATIONS if value == "false" else FLAGS).get(name)
        if flag and key_of(flag) in options:
            words += [flag] if value in ("true", "false") else [flag, value]
        else:
            words += ["--set", f"{name}={value}"]
    return shlex.join(["bbpipe", *map(_without_secret, words)])


def _without(words: list[str], flags: Collection[str]) -> Iterator[str]:
    """`flags` take a value. The switches that say where to stop go too."""
    remaining = iter(words)
    for word in remaining:
        if word in flags:
            next(remaining, None)
        elif word.partition("=")[0] not in (*flags, *_STOP_SWITCHES):
            yield word


def _without_secret(word: str) -> str:
    if word == "--no-password" or not _MAY_BE_SECRET.search(word):
        return word
    flag, equals, _ = word.partition("=")
    return f"{flag}=DSN" if equals and flag.startswith("--") else "DSN"
