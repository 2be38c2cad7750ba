"""Tells which parts a stored backup lacks, without reading its data."""

import os
from collections import Counter
from contextlib import suppress
from functools import partial

from bbpipe.formats.frames import TAIL_BYTES, measure_index
from bbpipe.pgformats.archives import MAIN, WAL, archive_name, archive_of
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.tar import BLOCK_BYTES, TERMINATOR
from bbpipe.pipeline.files import exists
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.backup import Backup, StoredArchive
from bbpipe.repository.encryption.stamp import ObjectStamp, read_header
from bbpipe.repository.listing import Listing, read_summary
from bbpipe.repository.names import (
    ENCRYPTED_MANIFEST_NAME,
    STORED_MANIFEST_NAME,
    archive_number,
    decrypted_name,
    part_name,
)
from bbpipe.repository.stores.base import in_parallel
from bbpipe.repository.stores.folder import Folder

_STAMP_BYTES = 4096
"""An object that `age` has encrypted anew may be so much smaller, with no stamp and fewer recipients."""


def missing_data(backup: Backup) -> list[str]:
    """Describe each missing part of the backup that a restore is sure to need."""
    if backup.is_plain:
        links = (os.path.join(backup.store.location, f"pg_tblspc/{oid}") for oid in backup.tablespaces)
        broken = [link for link in links if os.path.islink(link) and not exists(os.fsencode(link))]
        return [f"the tablespace that {link} leads to is missing" for link in broken]
    recorded = backup.record.parts if backup.record else {}
    wanted = {MAIN, *map(archive_number, recorded)} - {WAL}
    if not recorded and MAIN in backup.archives:
        wanted |= backup.tablespaces.keys()
    findings = [f"{archive_name(number).decode()} is missing" for number in sorted(wanted - backup.archives.keys())]
    for number, archive in backup.archives.items():
        if number != WAL:
            findings += _lost_object(backup, archive)
    return findings


def altered_parts(backup: Backup) -> list[str]:
    """Describe the other ways in which the backup differs from what was written.

    A restore may succeed despite these: the WAL may come from elsewhere, or an archive may only have been repacked.
    """
    findings = _lost_object(backup, backup.archives[WAL]) if WAL in backup.archives else []
    if backup.is_encrypted and backup.record and (encrypted := backup.record.encrypted):
        name, item = ENCRYPTED_MANIFEST_NAME, backup.items.get(ENCRYPTED_MANIFEST_NAME)
        if not item:
            findings.append(f"{name} is missing")
        elif item.size != encrypted.manifest_bytes:
            findings.append(f"{name} has {item.size} bytes, but was written with {encrypted.manifest_bytes}")
    if backup.record and not backup.is_plain:
        for name, size in backup.record.parts.items():
            archive = backup.archives.get(archive_number(name))
            if not archive:
                findings.append(f"{name} is missing")
            elif archive.file.name == name and archive.file.size != size:
                findings.append(f"{name} has {archive.file.size} bytes, but was written with {size}")
    elif isinstance(backup.store, Folder) and not backup.is_encrypted:
        # Without a record, the check must read each tar's end and the whole manifest. That is cheap only in a folder.
        tars = {number: archive for number, archive in backup.archives.items() if not archive.compression}
        least_bytes = _least_tar_bytes(backup) if tars.keys() - {WAL} else Counter[int]()
        for number, archive in tars.items():
            if archive.file.size < least_bytes[number] or not _ends_well(archive):
                findings.append(f"{archive.file.name} is cut short")
    return findings


def misplaced_objects(backup: Backup, token: str) -> list[str]:
    """Describe each encrypted object whose header shows, without an identity, that it is not what its name says."""

    def finding(name: str) -> str | None:
        try:
            if stamp := ObjectStamp.of(read_header(partial(backup.store.get, name))):
                stamp.require_place(token, name)
        except FormatError as error:
            return f"{name}: {error}"
        return None

    return list(filter(None, in_parallel(backup.store, finding, sorted(filter(decrypted_name, backup.items)))))


def encrypted_damage(backup: Backup) -> list[str]:
    """Describe what shows to be wrong with an encrypted backup once it is opened. This raises IdentityError."""
    if not backup.is_encrypted:
        return []
    decrypted = backup.decrypted
    if findings := decrypted.findings or missing_data(backup):
        return list(findings)
    try:
        if backup.manifest:
            read_summary(backup.manifest)
    except FormatError as error:
        return [f"{STORED_MANIFEST_NAME}: {error}"]
    if not (record := decrypted.record):
        return []
    if backup.record and backup.record.id != record.id:
        return [f"{STORED_MANIFEST_NAME} and {ENCRYPTED_MANIFEST_NAME} are of different backups"]
    return [
        f"{part_name(backup.archives[number].file.name, len(archive.file.parts))} is missing"
        for number, archive in decrypted.archives.items()
        if archive.file.size < record.parts.get(archive.file.name, 0)
    ]


def _least_tar_bytes(backup: Backup) -> Counter[int]:
    """Return the smallest size that each archive can have, judging by the manifest.

    A tar's end is not enough to go by: one that is cut in a page's free space ends in zeros, as a whole one does.
    """
    least_bytes = Counter[int]()
    with backup.judging():
        for path, size in Listing(backup.manifest).sizes() if backup.manifest else ():
            least_bytes[archive_of(path, backup.archives)] += BLOCK_BYTES + size
    return least_bytes


def _lost_object(backup: Backup, archive: StoredArchive) -> list[str]:
    """Describe the first numbered object that the archive lacks, if any.

    In plain text, every object but the last holds a whole number of mebibytes, so one of another size is the last.
    """
    file = archive.file
    following = part_name(file.name, len(file.parts))
    if any(name > following and name.startswith(file.name + ".0") for name in backup.items):
        return [f"{following} is missing"]
    recorded_size = backup.record.parts.get(file.name, 0) if backup.record else 0
    if archive.is_encrypted:
        is_lost = file.size + _STAMP_BYTES * len(file.parts) < recorded_size
    elif file.parts[-1].length % MIB:
        return []
    else:
        is_lost = file.size < recorded_size if recorded_size else not _ends_well(archive)
    return [f"{file.name} is cut short, or {following} is missing"] if is_lost else []


def _ends_well(archive: StoredArchive) -> bool:
    """Whether the archive ends with a tar's terminator or, if it is compressed, with bbpipe's index."""
    if not archive.compression:
        return archive.file.tail(len(TERMINATOR)) == TERMINATOR
    with suppress(FormatError):
        return measure_index(archive.compression, archive.file.tail(TAIL_BYTES)) is not None
    return False
