"""Turns a server's configuration, wherever its files lie, into the few files that work inside a data directory.

Each include is replaced by what it includes. So the result needs no other file, and survives a tool that moves just
the main ones, as Debian's pg_createcluster does.
"""

import os
import re
from collections.abc import Iterator

import msgspec

from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.hosts import HOSTS_PATH
from bbpipe.pgformats.settings import (
    CONF_PATH,
    GATHERED_MARK,
    INCLUDE_DIRECTIVES,
    MAX_INCLUDE_DEPTH,
    ConfigurationFiles,
    included_names,
    parse_settings,
)

HBA_PATH, IDENT_PATH = b"pg_hba.conf", b"pg_ident.conf"
MAX_GATHERED_BYTES = 16 << 20

_SOURCES_OWN_PATHS = (
    "data_directory",
    "config_file",
    "hba_file",
    "ident_file",
    "hosts_file",
    "external_pid_file",
    "stats_temp_directory",
)
_RULE_INCLUDE = re.compile(rb'\s*(include|include_if_exists|include_dir)\s+(?:"([^"]+)"|([^\s"#]+))\s*(?:#.*)?')
_LIST_FILE = re.compile(rb"[^#]*?[\s,]@([^\s,#]+)")


class ConfigurationPaths(msgspec.Struct, frozen=True, kw_only=True):
    """Where a running server has its files. Each path is absolute."""

    data_directory: bytes
    config_file: bytes
    hba_file: bytes
    ident_file: bytes
    hosts_file: bytes | None = None
    """None on the versions that lack it."""


class Gathering:
    """The constructor reads all the files. It raises FormatError if a main one is absent, or they are too large."""

    def __init__(self, paths: ConfigurationPaths, files: ConfigurationFiles) -> None:
        self._files = files
        self._home = os.path.normpath(paths.data_directory) + b"/"
        self._read_bytes = 0
        self.outside: list[bytes] = []
        """The files and folders that lie outside the data directory."""
        self.list_files: list[bytes] = []
        """The files that a rule names with @. They are not gathered."""
        roots = {CONF_PATH: paths.config_file, HBA_PATH: paths.hba_file, IDENT_PATH: paths.ident_file}
        if paths.hosts_file:
            roots[HOSTS_PATH] = paths.hosts_file
        self.contents = {name: self._gather(name, path) for name, path in roots.items()}
        """Each of those files, by its name in a data directory."""

    def _gather(self, name: bytes, path: bytes) -> bytes:
        # A server starts without the others.
        if (content := self._read(path)) is None and name in (CONF_PATH, HBA_PATH):
            raise FormatError(f"{shown(path)} is missing")
        lines = self._lines(path, content or b"", has_settings=name == CONF_PATH, depth=0)
        return b"".join(line + b"\n" for line in (GATHERED_MARK + _as_comment(path), *lines))

    def _read(self, path: bytes) -> bytes | None:
        if (content := self._files.read(path)) is not None:
            self._note(path)
            self._read_bytes += len(content) + len(path)
            if self._read_bytes > MAX_GATHERED_BYTES:
                raise FormatError(f"with its includes, it has more than {MAX_GATHERED_BYTES >> 20} MiB")
        return content

    def _note(self, path: bytes) -> None:
        if not (path + b"/").startswith(self._home):
            self.outside.append(path)

    def _lines(self, path: bytes, content: bytes, *, has_settings: bool, depth: int) -> Iterator[bytes]:
        if depth > MAX_INCLUDE_DEPTH:
            raise FormatError(f"its includes are nested too deeply, at {shown(path)}")
        for line in content.removesuffix(b"\n").split(b"\n"):
            name, value = _setting_in(line) if has_settings else _include_in(line)
            if name in _SOURCES_OWN_PATHS:
                yield b"# not inherited from the source: " + line
            elif name in INCLUDE_DIRECTIVES and (included := self._included(path, name, value)) is not None:
                yield b"# gathered below: " + line
                for inner_path, inner_content in included:
                    yield b"# from " + _as_comment(inner_path)
                    yield from self._lines(inner_path, inner_content, has_settings=has_settings, depth=depth + 1)
                    # In pg_hba.conf, a backslash at the file's end would otherwise join the next line to its last.
                    yield b""
                    yield b"# end of " + _as_comment(inner_path)
            else:
                if not has_settings and (list_file := _LIST_FILE.match(line)):
                    self.list_files.append(os.path.join(os.path.dirname(path), list_file[1]))
                yield line

    def _included(self, including: bytes, directive: str, value: bytes) -> list[tuple[bytes, bytes]] | None:
        """The path and the content of each file that a directive includes, or None if what it names is absent."""
        path = os.path.normpath(os.path.join(os.path.dirname(including), value))
        if directive != "include_dir":
            return None if (content := self._read(path)) is None else [(path, content)]
        if (names := self._files.names_in(path)) is None:
            return None
        self._note(path)
        paths = [os.path.join(path, name) for name in included_names(names)]
        return [(each, self._read(each) or b"") for each in paths]


def _setting_in(line: bytes) -> tuple[str, bytes]:
    setting = next(parse_settings(line, CONF_PATH), None)
    return (setting.name, os.fsencode(setting.value)) if setting else ("", b"")


def _include_in(rule: bytes) -> tuple[str, bytes]:
    match = _RULE_INCLUDE.fullmatch(rule)
    return (match[1].decode(), match[2] or match[3]) if match else ("", b"")


def _as_comment(path: bytes) -> bytes:
    """No character of a path may end the comment, or continue it on the next line."""
    return re.sub(rb"[\r\n\\]", b"?", path)
