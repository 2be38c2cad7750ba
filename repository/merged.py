"""What sets a merged backup apart: its record and its name follow from those of the incremental that it was made of."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from bbpipe.pipeline.errors import UsageError
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.names import MERGED_SUFFIX, STAMP
from bbpipe.repository.place import Place
from bbpipe.repository.record import ORDER_STEP_SECONDS, BackupRecord
from bbpipe.repository.series import as_literal, place_of_series, with_time


def merged_location(backup: KnownBackup) -> str:
    """Beside the backup, in its series. No later backup can take that name, and a listing shows it next."""
    store = backup.stored.store
    if store.parent().location == store.location:
        raise UsageError(f"{store.location} has no room beside it", "name a location with --to or target.path")
    stamps = list(STAMP.finditer(store.location, len(Place.around(store).location)))
    end = stamps[-1].end() if stamps else len(store.location)
    return store.location[:end] + MERGED_SUFFIX + store.location[end:]


def merged_path(path: str, backup: KnownBackup) -> str:
    """Fill in {time}, if a target's path has it, as it is for the merge of that backup."""
    if not place_of_series(path):
        return path
    return as_literal(with_time(path, backup.started_seconds, MERGED_SUFFIX))


def series_of_merged(location: str) -> str | None:
    """The path with {time} in it that has given this location, if one has."""
    stamps = [each for each in STAMP.finditer(location) if each[0].endswith(MERGED_SUFFIX)]
    if not stamps:
        return None
    return f"{as_literal(location[: stamps[-1].start()])}{{time}}{as_literal(location[stamps[-1].end() :])}"


def is_merged_from(merged: KnownBackup, backup: KnownBackup) -> bool:
    """Whether `merged` is a finished, sound full backup of the same moment."""
    moments = {(each.system_id, each.start, each.end_lsn, each.started_seconds) for each in (merged, backup)}
    return merged.is_finished and not (merged.trouble or merged.parent) and len(moments) == 1


def record_of_merge(copied: BackupRecord, chain: Sequence[KnownBackup]) -> BackupRecord:
    """`copied` is the record that a copy of the chain's last backup would have.

    The result is a full backup of the same moment. It comes half a step after that backup, and so before any that
    was taken since.
    """
    damaged: dict[str, list[int]] | None = None
    for blocks in (each.damaged_pages for each in chain if each.damaged_pages is not None):
        damaged = damaged or {}
        for path, numbers in blocks.items():
            damaged[path] = sorted({*damaged.get(path, ()), *numbers})
    return replace(
        copied,
        id=os.urandom(16).hex(),
        parent=None,
        ended_seconds=copied.ended_seconds or chain[-1].ended_seconds,
        follows_seconds=max(each.order_seconds for each in chain) - ORDER_STEP_SECONDS / 2,
        damaged_pages=damaged,
    )
