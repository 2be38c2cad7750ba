"""Takes a backup's record from its source, which makes it, to its target, which stores it."""

from collections.abc import Mapping
from typing import IO

from msgspec.structs import replace

from bbpipe.contracts.facts import PagesDamaged
from bbpipe.pgformats.errors import FormatError
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError
from bbpipe.pipeline.messages import Fact
from bbpipe.repository.record import BackupRecord, add_record
from bbpipe.stages.deferred.range_log import RangeLog
from bbpipe.stages.verdicts.damaged_pages import damaged_blocks


class Described(Fact, frozen=True):
    """The source posts this before it ends. The target adds the archives' sizes, and stores it in the manifest."""

    record: BackupRecord


def store_record(
    manifest: IO[bytes], parts: Mapping[str, int], context: Context, ranges: RangeLog | None = None
) -> None:
    """Add the backup's record, and any table of its ranges, to its manifest, once the source has ended."""
    described = context.latest(Described)
    record = described.record if described else None
    if record and (blocks := damaged_blocks(context.all(PagesDamaged))) is not None:
        record = replace(record, damaged_pages=blocks)
    table = ranges.manifest_paths(parts) if ranges else []
    try:
        if not add_record(manifest, record, parts, table):
            context.warn("the manifest has an unusual layout, so this copy has no record of its lineage")
    except FormatError as error:
        raise DamageError(f"the copy is damaged: {error}", "suspect the disk or memory, and run again") from None
