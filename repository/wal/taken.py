"""What becomes of a file whose name the archive has already. Only other content under that name refuses it."""

from collections.abc import Callable
from contextlib import suppress

from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import BbpipeError, DamageError
from bbpipe.repository.stores.base import ClosedError, LockedError
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.names import folder_of
from bbpipe.repository.wal.note import Note

OTHER_WAL_HINT = (
    "two servers have written this timeline, as when a copy is started with archive_mode on; "
    "turn that off in the copy, or give the server that is to go on a new place and a new backup"
)


class OtherWalError(DamageError):
    """The archive holds other WAL than the server's."""


def other_content(archive: WalArchive, name: str, hint: str = OTHER_WAL_HINT) -> OtherWalError:
    return OtherWalError(f"{archive.location_of(name)} is there already, with other content", hint)


def settle_taken_name(
    archive: WalArchive, name: str, agrees: Callable[[Note], bool], own: Callable[[], tuple[Note, bytes]]
) -> None:
    """Return once the archive durably has the server's file, whose note and frame `own` gives.

    All of the stored object is read, since the server may now drop its copy.
    """
    archive.check_place()
    found = archive.attempt(name, archive.read_stored)
    if not isinstance(found, BbpipeError):
        if not agrees(found.note):
            raise other_content(archive, name)
        archive.make_durable(name)
        return
    if name not in archive.items_in(folder_of(name), name):
        raise found
    if not isinstance(start := archive.attempt(name, archive.readable_note), BbpipeError | None) and not agrees(start):
        raise other_content(archive, name)
    note, frame = own()
    if isinstance(found, DamageError):
        with suppress(LockedError, ClosedError):
            archive.replace(note, frame)
            outlet.warn(found.message, "the server's sound copy is stored in its place")
            return
    if spare := archive.put_spare(note, frame):
        hint = f"it cannot be compared, so the server's copy is stored beside it, as {spare}"
        outlet.warn(found.message, hint)
