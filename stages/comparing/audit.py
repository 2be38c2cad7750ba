"""Notices pages that differ from the chain, though by the WAL summaries they should not."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.relations import MAIN_FORK, PAGE_BYTES, parse_relation_path
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import Problem
from bbpipe.pipeline.messages import Fact
from bbpipe.repository.findings import Code, Finding
from bbpipe.server.changed_blocks import Changes

HEAD_BYTES = 24
"""The size of a page's header, which is all that the audit looks at."""
_HEAD = struct.Struct("<II8xH")
_MOST_EXAMPLES = 3


class Audited(Fact, frozen=True):
    """The pages that a backup by the summaries would have missed. The record and the report take it up."""

    pages: int = 0
    examples: tuple[str, ...] = ()
    missed_lsn: int | None = None
    """The earliest change in the WAL that the chain is proved to lack."""

    def joined(self, other: "Audited") -> "Audited":
        lsns = [lsn for lsn in (self.missed_lsn, other.missed_lsn) if lsn is not None]
        examples = (self.examples + other.examples)[:_MOST_EXAMPLES]
        return Audited(self.pages + other.pages, examples, min(lsns, default=None))

    def announce(self, context: Context) -> None:
        """Call this once, with all that the audit has found, before the record is made."""
        if self.pages:
            context.warn(self.problem().message, self.problem().hint)
        context.post(self)
        context.wait(Audited)

    def problem(self) -> Problem:
        if self.missed_lsn is None:
            cause = "they were changed without WAL, so suspect the server's storage, or a tool that edits its files"
        else:
            cause = f"earlier backups of the chain that started after {format_lsn(self.missed_lsn)} may lack rows"
        return Finding(
            Code.MISSED_PAGES,
            f"{self.pages} page(s) differ from the chain, though the WAL summaries do not list them, "
            f"and replay would not mend them: {', '.join(self.examples)}",
            f"this backup has them as the server has; {cause}",
            facts={"pages": self.pages, "missed_lsn": format_lsn(self.missed_lsn) if self.missed_lsn else None},
        ).problem(with_choices=False)


class DifferingPage(msgspec.Struct, frozen=True, gc=False):
    block: int
    head: bytes


@dataclass(frozen=True, kw_only=True)
class Audit:
    """It is true only of a server that descends from the chain's newest backup.

    Pages also differ for harmless reasons: hints are set without WAL, and a standby's pages have other free space than
    its primary's. Neither moves a page's LSN. So a page counts only if its LSN is too late for the chain's copy, or if
    neither can have happened.
    """

    listed: Changes
    """What the summaries list since the newest backup's start."""
    until_lsn: int
    """How far they reach. Nothing can be said of a page that has changed later."""
    known_lsns: Sequence[int]
    """For each backup, the last LSN that a page which it gives can have had when it was last seen on the server."""
    is_exact: bool
    """Whether all pages came from this primary, which has page checksums, and so writes WAL for hints too."""

    def examine(self, path: bytes, pages: Sequence[DifferingPage], origins: Iterable[int]) -> Audited:
        """`origins` gives, for each page, the number of the backup that has the other copy of it."""
        file, found = parse_relation_path(path), Audited()
        if not file or file.relation.fork != MAIN_FORK:
            return found
        is_listed = self.listed.lists(file)
        for page, origin in zip(pages, origins, strict=True):
            high, low, special_offset = _HEAD.unpack_from(page.head)
            # A page without an LSN has been added to the file, which is never logged.
            if not origin or not 0 < (lsn := high << 32 | low) < self.until_lsn or is_listed(page.block):
                continue
            is_missed = lsn > self.known_lsns[origin - 1]
            # SP-GiST changes its first page without WAL.
            may_be_metapage = not (file.segment or page.block) and special_offset < PAGE_BYTES
            if is_missed or (self.is_exact and not may_be_metapage):
                found = found.joined(Audited(1, (f"{shown(path)} block {page.block}",), lsn if is_missed else None))
        return found
