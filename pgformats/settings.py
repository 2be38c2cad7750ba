"""A cluster's configuration files, read as the server reads them."""

import codecs
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

CONF_PATH = b"postgresql.conf"
AUTO_CONF_PATH = b"postgresql.auto.conf"
MAX_INCLUDE_DEPTH = 10
"""How deeply includes may nest. The server has the same limit."""
INCLUDE_DIRECTIVES = ("include", "include_if_exists", "include_dir")
GATHERED_MARK = b"# Gathered by bbpipe from "
"""The start of a file that was made from configuration outside its source's data directory."""

_LINE = re.compile(
    rb"""[ \t\r]* (?P<name> [A-Za-z_\x80-\xff] [\w.\x80-\xff]*+ )
         [ \t\r]* =?+ [ \t\r]*
         (?: ' (?P<quoted> (?: [^'\\] | \\. | '' )*+ ) ' | (?P<bare> [^ \t\r#'=]+ ) )
         [ \t\r]* (?: \# .* )?""",
    re.VERBOSE,
)
_ESCAPE = re.compile(rb"''|\\([0-7]{1,3})|\\(.)")
_CONTROL_CHARACTERS = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_VALUE_ESCAPES = str.maketrans({"'": "''", "\\": "\\\\", "\n": "\\n", "\r": "\\r"})


class Setting(msgspec.Struct, frozen=True):
    """One line of a configuration file. Its value may be a secret."""

    spelling: str
    """The name, in the letter case that the file has."""
    value: str
    file: bytes
    line_index: int

    @property
    def name(self) -> str:
        return self.spelling.lower()


def parse_settings(content: bytes, file: bytes) -> Iterator[Setting]:
    """Yield the lines that set or include something. A malformed line is skipped, and left for the server to report."""
    for index, line in enumerate(content.removeprefix(codecs.BOM_UTF8).split(b"\n")):
        if match := _LINE.fullmatch(line):
            value = match["bare"] or _ESCAPE.sub(_unescaped, match["quoted"]).partition(b"\0")[0]
            yield Setting(os.fsdecode(match["name"]), os.fsdecode(value), file, index)


def format_setting(name: str, value: str) -> bytes:
    """The line that sets `name`. The value is escaped, so the result is one line whatever the value holds."""
    return os.fsencode(f"{name} = '{value.translate(_VALUE_ESCAPES)}'\n")


def is_true(value: str) -> bool:
    """Whether the server reads the value as true: "on", "1", or any prefix of "true" or "yes", in any letter case."""
    word = value.lower()
    return word in ("on", "1") or (word != "" and ("true".startswith(word) or "yes".startswith(word)))


def _unescaped(escape: re.Match[bytes]) -> bytes:
    octal, character = escape.groups()
    if octal:
        return bytes([int(octal, 8) % 256])
    return _CONTROL_CHARACTERS.get(character, character) if character else b"'"


class ConfigurationFiles(Protocol):
    """Where configuration is read from. A relative path starts at the data directory, which is itself "."."""

    def read(self, path: bytes) -> bytes | None:
        """The file's content, or None if it is absent or cannot be read."""

    def names_in(self, folder: bytes) -> list[bytes] | None:
        """The files directly in a folder, or None if it is absent or cannot be read."""


class Include(msgspec.Struct, frozen=True):
    path: bytes
    is_folder: bool
    was_read: bool = False


@dataclass
class Configuration:
    """What postgresql.conf, postgresql.auto.conf and all that they include say."""

    files: ConfigurationFiles
    home: bytes | None
    """The absolute path of the data directory, if it has one yet."""
    settings: list[Setting] = field(default_factory=list, repr=False)
    """The settings in the order in which the server reads them. The last line with a given name wins."""
    paths: list[bytes] = field(default_factory=list)
    """The files that were read."""
    unread: list[Include] = field(default_factory=list)
    """The included files and folders that are inside the data directory, but could not be read."""
    outside: list[Include] = field(default_factory=list)
    """The included files and folders that are outside the data directory, except optional files that are absent."""
    is_inherited: bool = False
    """Whether the files were written for a data directory that lay elsewhere."""
    misdirected: list[tuple[Setting, bytes]] = field(default_factory=list)
    """The includes that name something in that other directory, each with the path that it has in this one."""

    @property
    def may_lie_elsewhere(self) -> bool:
        """Whether a server on this directory may have its postgresql.conf in another place, as on Debian."""
        return not self.has_file(CONF_PATH) or (self.files.read(CONF_PATH) or b"").startswith(GATHERED_MARK)

    @property
    def is_partial(self) -> bool:
        """Whether a server may read settings that are not among these."""
        return CONF_PATH not in self.paths or bool(self.unread) or not all(each.was_read for each in self.outside)

    def value(self, name: str, default: str = "") -> str:
        return next((each.value for each in reversed(self.settings) if each.name == name), default)

    def has_file(self, path: bytes) -> bool:
        return os.path.basename(path) in (self.files.names_in(os.path.dirname(path) or b".") or [])

    def locate(self, text: str, folder: bytes = b"") -> bytes:
        """The path that a setting names, relative to the data directory if it is inside."""
        path = os.path.normpath(os.path.join(folder, os.fsencode(text)))
        if self.home and (path + b"/").startswith(self.home + b"/"):
            return os.path.relpath(path, self.home)
        return (self.is_inherited and self._path_in_source(path)) or path

    def is_misdirected(self, text: str) -> bool:
        """Whether an absolute path names something of the source's data directory, which this one has too."""
        path = os.path.normpath(os.fsencode(text))
        is_own = self.home and (path + b"/").startswith(self.home + b"/")
        return os.path.isabs(path) and not is_own and not is_outside(self.locate(text))

    def _path_in_source(self, path: bytes) -> bytes | None:
        """The part of an absolute path that lies in the source's data directory, if it does.

        A backup does not say where that directory was. Unless data_directory does, the path counts as lying in it if
        this directory has the same file, and the rest is not seen to be some other folder.
        """
        named = os.path.normpath(os.fsencode(self.value("data_directory")))
        for slash in re.finditer(b"/", path if os.path.isabs(path) else b""):
            folder, rest = path[: slash.start()], path[slash.end() :]
            if folder == named:
                return rest
            if os.path.isabs(named) or not folder or (folder + b"/").startswith(b"/etc/"):
                continue
            if self.has_file(rest) or self.files.names_in(rest):
                names = self.files.names_in(folder)
                if not names or b"PG_VERSION" in names:
                    return rest
        return None


def is_outside(path: bytes) -> bool:
    """Whether a path from `Configuration.locate` lies outside the data directory."""
    return (path + b"/").startswith((b"/", b"../"))


def read_configuration(files: ConfigurationFiles, home: bytes | None = None, main: bytes = CONF_PATH) -> Configuration:
    """`main` is where postgresql.conf lies."""
    return _read_all(Configuration(files, home), main)


def read_inherited(files: ConfigurationFiles, home: bytes | None = None) -> Configuration:
    """Read a copy's configuration, taking a path in its source's data directory to mean the copy's own file."""
    return _read_all(Configuration(files, home, is_inherited=True), CONF_PATH)


def _read_all(configuration: Configuration, main: bytes) -> Configuration:
    for path in (main, AUTO_CONF_PATH):
        _read_file(configuration, path, ())
    return configuration


def _read_file(configuration: Configuration, path: bytes, including: tuple[bytes, ...]) -> bool:
    """Add a file's settings to the configuration, and return False if the file could not be read.

    `including` holds the files whose includes led to this one. A cycle, or too deep a nesting, is skipped.
    """
    if path in including or len(including) > MAX_INCLUDE_DEPTH:
        return True
    content = configuration.files.read(path)
    if content is not None:
        configuration.paths.append(path)
    for setting in parse_settings(content or b"", path):
        if setting.name in INCLUDE_DIRECTIVES:
            _include(configuration, setting, (*including, path))
        else:
            configuration.settings.append(setting)
    return content is not None


def _include(configuration: Configuration, directive: Setting, including: tuple[bytes, ...]) -> None:
    path = configuration.locate(directive.value, os.path.dirname(directive.file))
    if configuration.is_misdirected(directive.value):
        configuration.misdirected.append((directive, path))
    is_folder = directive.name == "include_dir"
    read = _read_folder if is_folder else _read_file
    was_read = read(configuration, path, including)
    if directive.name == "include_if_exists" and not (was_read or configuration.has_file(path)):
        return
    if is_outside(path):
        configuration.outside.append(Include(path, is_folder, was_read))
    elif not was_read:
        configuration.unread.append(Include(path, is_folder))


def _read_folder(configuration: Configuration, folder: bytes, including: tuple[bytes, ...]) -> bool:
    names = configuration.files.names_in(folder)
    for name in included_names(names or []):
        path = os.path.normpath(os.path.join(folder, name))
        if not _read_file(configuration, path, including) and not is_outside(path):
            configuration.unread.append(Include(path, is_folder=False))
    return names is not None


def included_names(names: list[bytes]) -> list[bytes]:
    """Of the files in a folder, those that include_dir reads, in its order."""
    return sorted(name for name in names if name.endswith(b".conf") and not name.startswith(b"."))
