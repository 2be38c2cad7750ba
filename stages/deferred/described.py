"""Takes a backup's record from its source, which makes it, to its target, which stores it."""

from collections.abc import Mapping
from typing import IO

from msgspec.structs import replace

from bbpipe.contracts.facts import PagesDamaged
from bbpipe.formats.map.blocks import MapPointer
from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.errors import FormatError
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError
from bbpipe.pipeline.messages import Fact
from bbpipe.repository.names import archive_number
from bbpipe.repository.record import BackupRecord, add_record
from bbpipe.stages.deferred.map_log import NO_MAP, Mapped
from bbpipe.stages.verdicts.damaged_pages import damaged_blocks


class Described(Fact, frozen=True):
    """The source posts this before it ends. The target adds what it has stored, and puts it in the manifest."""

    record: BackupRecord


def store_record(manifest: IO[bytes], parts: Mapping[str, int], context: Context) -> None:
    """Add the backup's record to its manifest, once the source has ended."""
    described = context.latest(Described)
    record = described.record if described else None
    if record and (blocks := damaged_blocks(context.all(PagesDamaged))) is not None:
        record = replace(record, damaged_pages=blocks)
    if record and (mapped := context.latest(Mapped)):
        record = replace(record, hash_seed=mapped.seed)
    try:
        if not add_record(manifest, record, parts, _map_pointer(parts, context)):
            context.warn("the manifest has an unusual layout, so this copy has no record of its lineage")
    except FormatError as error:
        raise DamageError(f"the copy is damaged: {error}", "suspect the disk or memory, and run again") from None


def _map_pointer(parts: Mapping[str, int], context: Context) -> MapPointer | None:
    if not (mapped := context.latest(Mapped)):
        return None
    if not set(map(archive_number, parts)) <= {*mapped.archives, WAL}:
        context.warn(f"a tablespace came after the data directory; {NO_MAP}", "`bbpipe copy` gives a backup a map")
        return None
    return mapped.pointer
