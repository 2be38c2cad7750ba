"""Points the paths in a copy's configuration away from its source's files."""

import os
from collections.abc import Iterator

from bbpipe.pgconf.draft import Draft
from bbpipe.pgconf.ties import Tie, rules_of
from bbpipe.pgformats.hosts import HOSTS_PATH, hosts_lines
from bbpipe.pgformats.settings import CONF_PATH, is_outside

_NEVER_RELATIVE = ("hba_file", "ident_file", "hosts_file", "data_directory")
"""The server takes these from the directory in which it was started, not from its data directory."""


def redirect_paths(draft: Draft, major: int) -> Iterator[str]:
    """Make each path into the source's data directory name the copy's own file. Yield the settings that change."""
    # The last goes first, since a replaced line shifts those after it.
    for line, path in sorted(dict(draft.configuration.misdirected).items(), key=lambda each: -each[0].line_index):
        if draft.may_edit(line.file):
            draft.replace(line, os.path.relpath(os.fsdecode(path), os.fsdecode(os.path.dirname(line.file) or b".")))
            yield line.name
    for name, rule in rules_of(Tie.READ_PATH, Tie.WRITTEN_PATH, major=major).items():
        if draft.configuration.is_misdirected(value := draft.configuration.value(name)):
            own = os.fsdecode(draft.configuration.locate(value))
            if not (name in _NEVER_RELATIVE and own == rule.harmless and _unset(draft, name)):
                draft.override({name: _spelled(draft, name, own)})
            yield name
    yield from _redirect_hosts(draft)
    # This comes last, since it shows which of the other paths lie in the source's directory.
    for name in rules_of(Tie.DATA_DIRECTORY, major=major):
        if (value := draft.configuration.value(name)) and os.fsencode(value.rstrip("/")) != draft.configuration.home:
            if not _unset(draft, name):
                # The server settles this one before it reads postgresql.auto.conf.
                draft.append({name: _spelled(draft, name, ".")}, CONF_PATH)
            yield name


def _redirect_hosts(draft: Draft) -> Iterator[str]:
    configuration = draft.configuration
    for line in reversed(hosts_lines(configuration)):
        own = {
            number: os.path.relpath(configuration.locate(text), line.folder or b".")
            for number, text in line.paths.items()
            if configuration.is_misdirected(text)
        }
        if own and draft.may_edit(line.file):
            draft.replace_span(line.file, line.span, line.with_paths(own))
            yield HOSTS_PATH.decode()


def cut_written_paths(draft: Draft, major: int) -> Iterator[str]:
    """Keep the copy from writing outside its data directory. Yield the settings that change."""
    for name, rule in rules_of(Tie.WRITTEN_PATH, major=major).items():
        if (value := draft.configuration.value(name)) and is_outside(draft.configuration.locate(value)):
            # A server takes an empty external_pid_file for a name, and complains of it.
            if not (name == "external_pid_file" and _unset(draft, name)):
                draft.override({name: rule.harmless})
            yield name


def _unset(draft: Draft, name: str) -> bool:
    """Return False if a line is left, in a file that is not the copy's."""
    draft.drop([each for each in draft.configuration.settings if each.name == name and draft.may_edit(each.file)])
    return not draft.configuration.value(name)


def _spelled(draft: Draft, name: str, relative: str) -> str:
    home = os.fsdecode(draft.configuration.home or b"")
    return os.path.normpath(os.path.join(home, relative)) if name in _NEVER_RELATIVE else relative
