"""Reads pg_hosts.conf, which gives a server a TLS certificate for each name by which clients reach it."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bbpipe.pgformats.settings import INCLUDE_DIRECTIVES, MAX_INCLUDE_DEPTH, Configuration, included_names

HOSTS_PATH = b"pg_hosts.conf"

_LINE = re.compile(rb"(?:\\\r?\n|.)+")
_CONTINUATION = re.compile(rb"\\\r?\n")
_FIELD_OR_COMMENT = re.compile(rb'#.*|(?:"[^"]*"?|,\s*|[^\s"#])+')
"""A list of names is one field, even with spaces after its commas."""
_QUOTED = re.compile(rb'"((?:[^"]|"")*)"')


class HostsLine(NamedTuple):
    file: bytes
    span: tuple[int, int]
    """Where the line is in its file. A backslash at its end continues it."""
    fields: tuple[bytes, ...]

    @property
    def is_include(self) -> bool:
        return len(self.fields) == 2 and os.fsdecode(self.fields[0]) in INCLUDE_DIRECTIVES

    @property
    def folder(self) -> bytes:
        """Where its relative paths start. For certificates and keys, that is the data directory."""
        return os.path.dirname(self.file) if self.is_include else b""

    @property
    def paths(self) -> dict[int, str]:
        """What it includes, or else the certificate, the key and any authority, by the number of the field."""
        texts = (_QUOTED.sub(lambda quoted: quoted[1].replace(b'""', b'"'), field) for field in self.fields[1:4])
        return {number: os.fsdecode(text) for number, text in enumerate(texts, 1) if text}

    def with_paths(self, paths: Mapping[int, bytes]) -> bytes:
        quoted = {number: b'"%b"' % path.replace(b'"', b'""') for number, path in paths.items()}
        return b" ".join(quoted.get(number, field) for number, field in enumerate(self.fields))


def hosts_lines(configuration: Configuration) -> list[HostsLine]:
    """The lines of the file that hosts_file names, and of those that it includes."""
    path = configuration.locate(configuration.value("hosts_file", HOSTS_PATH.decode()))
    return list(_lines(configuration, path, set(), depth=0))


def _lines(configuration: Configuration, path: bytes, seen: set[bytes], depth: int) -> Iterator[HostsLine]:
    if path in seen or depth > MAX_INCLUDE_DEPTH:
        return
    seen.add(path)
    for match in _LINE.finditer(configuration.files.read(path) or b""):
        fields = _FIELD_OR_COMMENT.findall(_CONTINUATION.sub(b"", match[0]))
        line = HostsLine(path, match.span(), tuple(field for field in fields if not field.startswith(b"#")))
        if not line.paths:
            continue
        yield line
        if line.is_include:
            included = configuration.locate(line.paths[1], line.folder)
            names = included_names(configuration.files.names_in(included) or [])
            for each in [os.path.join(included, name) for name in names] or [included]:
                yield from _lines(configuration, each, seen, depth + 1)
