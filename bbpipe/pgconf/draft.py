"""A copy's configuration files while they are being changed."""

import os
from collections.abc import Callable, Iterable, Mapping

from bbpipe.pgformats.archives import EDITABLE
from bbpipe.pgformats.hosts import hosts_lines
from bbpipe.pgformats.recovery import SIGNAL_FILES, with_settings
from bbpipe.pgformats.settings import (
    AUTO_CONF_PATH,
    Configuration,
    ConfigurationFiles,
    Setting,
    format_setting,
    parse_settings,
    read_configuration,
    read_inherited,
)

_DROPPED = b"# not for this copy: "


class Draft:
    """It reads as the files will once `edits` has been written.

    No edit makes a file shorter. A later restore relies on that: a size of postgresql.auto.conf that differs from the
    manifest's tells it that the file was edited.
    """

    def __init__(
        self,
        files: ConfigurationFiles,
        home: bytes | None,
        may_edit: Callable[[bytes], bool],
        *,
        is_inherited: bool = True,
    ) -> None:
        self._files = files
        self._home = home
        self._read_all = read_inherited if is_inherited else read_configuration
        self._configuration: Configuration | None = None
        self.may_edit = may_edit
        self.edits: dict[bytes, bytes] = {}

    @property
    def configuration(self) -> Configuration:
        self._configuration = self._configuration or self._read_all(self, self._home)
        return self._configuration

    def read(self, path: bytes) -> bytes | None:
        return self.edits[path] if path in self.edits else self._files.read(path)

    def names_in(self, folder: bytes) -> list[bytes] | None:
        return self._files.names_in(folder)

    def append(self, settings: Mapping[str, str], path: bytes = AUTO_CONF_PATH) -> None:
        """The file is made if it is absent, even for no settings."""
        mark = b"" if path in EDITABLE else b"\n" + _DROPPED + b"what the files above give these settings\n"
        self._write(path, with_settings((self.read(path) or b"") + mark, settings))

    def override(self, settings: Mapping[str, str], remark: bytes = b"") -> None:
        """Add the settings to postgresql.auto.conf, except those that have that value from there already.

        Each new line ends with `remark`, which is a comment by which `take_back` finds it.
        """
        last_lines = {each.spelling: (each.file, each.value) for each in self.configuration.settings}
        if new := {name: value for name, value in settings.items() if last_lines.get(name) != (AUTO_CONF_PATH, value)}:
            self.append(new)
            if remark:
                for line in self._auto_conf_lines()[-len(new) :]:
                    self._change(line, lambda text: text + remark)

    def take_back(self, remark: bytes) -> None:
        texts = (self.read(AUTO_CONF_PATH) or b"").split(b"\n")
        self.drop(line for line in self._auto_conf_lines() if texts[line.line_index].endswith(remark))

    def drop(self, lines: Iterable[Setting], *, are_secret: bool = False) -> None:
        """Turn these lines into comments. Those that `are_secret` lose their text."""
        for line in lines:
            self._change(line, lambda text: _DROPPED + (b"." * len(text) if are_secret else text))

    def replace(self, line: Setting, value: str) -> None:
        """Give a line another value. This shifts the later lines of its file."""
        new_text = format_setting(line.spelling, value).rstrip(b"\n")
        self._change(line, lambda text: _DROPPED + text + b"\n" + new_text)

    def replace_span(self, path: bytes, span: tuple[int, int], text: bytes) -> None:
        """The same for a line of pg_hosts.conf, where a comment goes on past a backslash as any line does."""
        content, (start, end) = self.read(path) or b"", span
        self._write(path, content[:start] + text + b" " + _DROPPED + content[start:end] + content[end:])

    def listed_edits(self) -> dict[bytes, bytes]:
        """The edited files that must match the manifest. An interrupted run may have made the edit."""
        paths = [*self.configuration.paths, *(line.file for line in hosts_lines(self.configuration))]
        contents = {path: self.read(path) or b"" for path in paths if self.may_edit(path)}
        return {path: content for path, content in contents.items() if path not in EDITABLE and _DROPPED in content}

    def signal_includes(self) -> list[Setting]:
        """The lines of postgresql.auto.conf that include a signal file."""
        lines = (each for each in self._auto_conf_lines() if each.name == "include_if_exists")
        return [each for each in lines if os.fsencode(each.value) in SIGNAL_FILES]

    def _auto_conf_lines(self) -> list[Setting]:
        return list(parse_settings(self.read(AUTO_CONF_PATH) or b"", AUTO_CONF_PATH))

    def _change(self, line: Setting, change: Callable[[bytes], bytes]) -> None:
        lines = (self.read(line.file) or b"").split(b"\n")
        lines[line.line_index] = change(lines[line.line_index])
        self._write(line.file, b"\n".join(lines))

    def _write(self, path: bytes, content: bytes) -> None:
        assert self.may_edit(path), os.fsdecode(path)
        if content != self.read(path):
            self.edits[path], self._configuration = content, None
