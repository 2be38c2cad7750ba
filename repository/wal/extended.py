"""An archive together with the WAL that survives in a pg_wal: as it would be if that were stored, and storing it."""

import os
import time
from functools import partial

from bbpipe.formats.compression import compress_checked
from bbpipe.formats.frames import Method
from bbpipe.pgformats.wal import History, history_name
from bbpipe.pgformats.wal.walk import Outline
from bbpipe.repository.stores.base import Item
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.intake import Offer, Ticket, WalIntake, add_small_file
from bbpipe.repository.wal.names import MARKS_FOLDER, folder_of, unfinished_name
from bbpipe.repository.wal.note import encode_object
from bbpipe.repository.wal.pg_wal import read_into
from bbpipe.repository.wal.surviving import SurvivingWal


class ExtendedArchive(WalArchive):
    """For planning a recovery. It is only read, and makes a surviving segment's object when that is asked for."""

    def __init__(self, surviving: SurvivingWal) -> None:
        archive = surviving.archive
        super().__init__(archive.place, archive.system_id, archive.keyring)
        self._surviving = surviving
        self._outlines = {
            name if each.is_complete else unfinished_name(name, each.length): each
            for name, each in surviving.outlines.items()
        }
        self._names = [*self._outlines, *map(history_name, surviving.histories)]

    def folder_names(self) -> list[str]:
        return sorted({*super().folder_names(), *map(folder_of, self._names)})

    def items_in(self, folder: str, prefix: str = "") -> dict[str, Item]:
        if folder == MARKS_FOLDER:
            names = [each.name for each in self._outlines.values() if each.needs_mark]
        else:
            names = [name for name in self._names if folder_of(name) == folder]
        own = {name: Item(0, time.time()) for name in names if name.startswith(prefix)}
        return dict(sorted((super().items_in(folder, prefix) | own).items()))

    def outline(self, name: str, stored_bytes: int | None = None) -> Outline:
        return self._outlines.get(name) or super().outline(name, stored_bytes)

    def history(self, timeline: int) -> History | None:
        return self._surviving.histories.get(timeline) or super().history(timeline)

    def _get(self, name: str, most_bytes: int | None = None) -> bytes:
        if not (outline := self._outlines.get(name)):
            return super()._get(name, most_bytes)
        with open(os.path.join(self._surviving.folders[outline.name], outline.name), "rb") as file:
            content = file.read(outline.length).ljust(outline.segment_bytes, b"\0")
        frame = compress_checked(Method("zstd", 1), content)
        return encode_object(self.note_for(name, frame, len(content), outline), frame)[:most_bytes]


def store_surviving(surviving: SurvivingWal, archive: WalArchive, method: Method, intake: WalIntake) -> None:
    """Return once all of it is durable in the archive."""
    for name in map(history_name, surviving.histories):
        with open(os.path.join(surviving.folders[name], name), "rb") as file:
            add_small_file(archive, method, name, file.read())
    tickets: list[Ticket] = []
    for name in surviving.outlines:
        offer = Offer(name, partial(read_into, os.path.join(surviving.folders[name], name)), lambda: True)
        tickets.append(intake.add(offer, tickets[-1] if tickets else None))
    for ticket in tickets:
        ticket.stored.result()
