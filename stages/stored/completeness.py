"""Tells which parts a stored backup lacks, without reading its data."""

import os
from contextlib import suppress

from pgformats.errors import FormatError
from pgformats.frames import TAIL_BYTES, measure_index
from pgformats.tar import TERMINATOR
from pipeline.files import exists
from pipeline.quantities import MIB
from stages.files.sink import MAIN, WAL, archive_name
from stages.storage.base import part_name
from stages.storage.folder import Folder
from stages.storage.parts import recorded_archive
from stages.stored.backup import Archive, Backup


def missing_data(backup: Backup) -> list[str]:
    """What a restore is sure to lack."""
    if backup.is_plain:
        links = (os.path.join(backup.store.location, f"pg_tblspc/{oid}") for oid in backup.tablespaces)
        broken = [link for link in links if os.path.islink(link) and not exists(os.fsencode(link))]
        return [f"the tablespace that {link} leads to is missing" for link in broken]
    recorded = backup.record.parts if backup.record else {}
    wanted = {MAIN, *map(recorded_archive, recorded)} - {WAL}
    if not recorded and MAIN in backup.archives:
        wanted |= backup.tablespaces.keys()
    findings = [f"{archive_name(number).decode()} is missing" for number in sorted(wanted - backup.archives.keys())]
    for number, archive in backup.archives.items():
        if number != WAL:
            findings += _lost_object(backup, archive)
    return findings


def altered_parts(backup: Backup) -> list[str]:
    """What else is not as it was written. A restore may yet succeed: on WAL from elsewhere, or after repacking."""
    findings = _lost_object(backup, backup.archives[WAL]) if WAL in backup.archives else []
    if backup.record and not backup.is_plain:
        for name, size in backup.record.parts.items():
            archive = backup.archives.get(recorded_archive(name))
            if not archive:
                findings.append(f"{name} is missing")
            elif archive.file.name.decode() == name and archive.file.size != size:
                findings.append(f"{name} has {archive.file.size} bytes, but was written with {size}")
    elif isinstance(backup.store, Folder):
        # Without a record, only a tar's own end shows that it is whole. In a folder, a look at that is free.
        for archive in backup.archives.values():
            if not archive.compression and not _ends_well(archive):
                findings.append(f"{archive.file.name.decode()} is cut short")
    return findings


def _lost_object(backup: Backup, archive: Archive) -> list[str]:
    """The first numbered object that it lacks. Each but the last has whole mebibytes."""
    file = archive.file
    following = part_name(file.name, len(file.parts))
    if any(name > following and name.startswith(file.name + b".0") for name in backup.items):
        return [f"{following.decode()} is missing"]
    if file.parts[-1].length % MIB:
        return []
    recorded_size = backup.record.parts.get(file.name.decode()) if backup.record else None
    is_lost = file.size < recorded_size if recorded_size else not _ends_well(archive)
    return [f"{file.name.decode()} is cut short, or {following.decode()} is missing"] if is_lost else []


def _ends_well(archive: Archive) -> bool:
    """With a tar's terminator, or with bbpipe's index."""
    if not archive.compression:
        return archive.file.tail(len(TERMINATOR)) == TERMINATOR
    with suppress(FormatError):
        return measure_index(archive.compression, archive.file.tail(TAIL_BYTES)) is not None
    return False
