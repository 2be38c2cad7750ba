"""Reads a backup that is one tar archive, from stdin or from a file."""

import fcntl
import os
import re
import select
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from bbpipe.contracts.sink import FileSink
from bbpipe.formats.age.header import ARMOR, MAGIC
from bbpipe.formats.compression import compression_of
from bbpipe.pgformats.archives import MAIN
from bbpipe.pgformats.errors import FormatError
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import DamageError, UsageError, os_failure
from bbpipe.pipeline.memory import private_memory
from bbpipe.repository.backup import OTHER_COPY_HINT
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.encryption.stamp import read_header
from bbpipe.repository.encryption.unencrypted import unencrypted
from bbpipe.repository.findings import Asker, weigh
from bbpipe.stages.sources.stored.damage import Damage
from bbpipe.stages.sources.stored.intake import Intake
from bbpipe.stages.sources.stored.read import Input

READ_BYTES = 1 << 20
_MAGIC_BYTES = 4
_MAIN_ARCHIVE = re.compile(r"base\.tar(\.\w+)?(\.age)?")
_TABLESPACE_ARCHIVE = re.compile(r"\d+\.tar(\.\w+)?(\.age)?")


@dataclass(kw_only=True)
class SingleArchive(Input):
    """An archive that is read once, from its start. Nothing is known of it before, so its filters do all checks."""

    path: str | None
    """None for stdin."""
    damage: Damage
    is_salvage: bool
    keyring: Keyring
    is_copied: bool
    """Whether the archive is copied into another tar backup."""
    needs_manifest: bool
    needs_wal: bool
    verifies_wal: bool
    accepted: Collection[str]

    @property
    def location(self) -> str:
        return self.path or "stdin"

    def prepare(self, context: Context) -> None:
        try:
            self._fd = os.open(self.path, os.O_RDONLY) if self.path else 0
        except OSError as error:
            raise os_failure("read", self.location, error) from None
        if os.isatty(self._fd):
            raise UsageError("stdin is a terminal, not an archive", "pipe a tar into this command")
        with suppress(OSError):
            fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, READ_BYTES)
        if beside := self._tablespace_archives_beside():
            self.lacks_tablespaces(f"{beside[0]} lies beside it")

    def give(self, sink: FileSink, intake: Intake) -> None:
        chunks = self._chunks(intake)
        start = _at_least(len(ARMOR), chunks)
        if start.startswith((MAGIC, ARMOR)):
            try:
                chunks = self._decrypted(start, chunks)
                start = _at_least(_MAGIC_BYTES, chunks)
            except FormatError as error:
                raise DamageError(f"{self.location}: {error}", OTHER_COPY_HINT) from None
        elif self.keyring.refuses_plain:
            weigh([unencrypted(self.location)], Asker.COPY).raise_refusals()
        intake.unpack(
            chain([memoryview(start)], chunks), sink, self.found, archive=MAIN, compression=compression_of(start)
        )

    def found(self, finding: str, hint: str | None = None) -> None:
        self.damage.found(self.location, finding, hint)

    def found_all(self, findings: list[str]) -> None:
        for finding in findings:
            self.found(finding)

    def lacks_tablespaces(self, evidence: str) -> None:
        """Refuse the archive as the user's mistake. Only a salvage goes on, and lists it as damage."""
        finding = f"the cluster has tablespaces, which this one archive does not hold ({evidence})"
        if not self.is_salvage:
            raise UsageError(f"{self.location}: {finding}", "name the folder that holds all of the backup's archives")
        self.found(finding)

    def _tablespace_archives_beside(self) -> list[str]:
        """The archives of tablespaces that lie in the same folder as base.tar.

        They are the only sign of a tablespace inside the data directory, of which base.tar itself says nothing.
        """
        folder, name = os.path.split(self.path or "")
        if _MAIN_ARCHIVE.fullmatch(name):
            with suppress(PermissionError):
                return sorted(filter(_TABLESPACE_ARCHIVE.fullmatch, os.listdir(folder)))
        return []

    def _decrypted(self, start: bytes, chunks: Iterator[memoryview]) -> Iterator[memoryview]:
        def first_bytes(count: int) -> bytes:
            nonlocal start
            start += _at_least(count - len(start), chunks)
            return start

        header = read_header(first_bytes, start)
        payload = self.keyring.open(header, self.location)
        if self.is_copied:
            self.keyring.require_encryption(self.location)
        return payload.decrypted(chain([start[header.length :]], chunks))

    def _chunks(self, intake: Intake) -> Iterator[memoryview]:
        buffer, context = private_memory(READ_BYTES), intake.context
        while True:
            with context.timed(context.starved):
                ready = select.select([self._fd], [], [], TICK_SECONDS)[0]
            if ready:
                if not (count := os.readv(self._fd, [buffer])):
                    return
                yield intake.count(buffer[:count])


def _at_least(count: int, chunks: Iterator[memoryview]) -> bytes:
    """Take chunks until they make up `count` bytes or have ended, and return them joined."""
    start = bytearray()
    while len(start) < count and (chunk := next(chunks, None)):
        start += chunk
    return bytes(start)
