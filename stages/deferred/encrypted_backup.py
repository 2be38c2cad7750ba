"""What the stages share while they encrypt a tar backup, and the last objects, which its commit stores."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import IO

from msgspec.structs import replace

from bbpipe.formats.age.header import plain_bytes
from bbpipe.formats.age.payload import Payload
from bbpipe.formats.map.blocks import BlockEncoder
from bbpipe.pgformats.archives import is_listed
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, ManifestRewriter, glimpse
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError, UsageError, failing_to
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.sharing import SharedValue
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.encryption.map_copy import encrypt_map
from bbpipe.repository.encryption.stamp import ObjectStamp
from bbpipe.repository.names import ENCRYPTED_MANIFEST_NAME, STORED_MANIFEST_NAME, decrypted_name
from bbpipe.repository.record import MAX_ENDING_BYTES, BackupRecord, Encrypted, add_record, find_record
from bbpipe.repository.stored_file import archive_sizes
from bbpipe.repository.stores.base import Item
from bbpipe.stages.deferred.described import store_record
from bbpipe.stages.deferred.map_log import MapLog
from bbpipe.stages.deferred.spool import large_files_folder, naming_temporary_folder, new_spool


class EncryptedBackup:
    """Gives each object of one backup its header and key, and holds the backup's manifest. Make it before the fork."""

    def __init__(self, keyring: Keyring, map_log: MapLog | None) -> None:
        self._keyring = keyring
        self._map_log = map_log
        self.nonce = SharedValue(b"")
        """The one in the backup's pg_control, once that has passed."""
        self._token = os.urandom(16).hex()
        self.manifest = tempfile.TemporaryFile()  # noqa: SIM115
        """The manifest waits here for the commit, so that its checksums never lie in the target in plain text."""

    def new_object(self, name: str) -> tuple[bytes, Payload]:
        """The header and the cipher for an object, with a key of its own."""
        file = self._keyring.new_file()
        return file.header(ObjectStamp(self._token, name, self._keyring.short_recipients).stanza), file.payload

    def last_objects(self, items: Mapping[str, Item], context: Context) -> Iterator[tuple[str, IO[bytes]]]:
        """Each by its name, in the order in which to store them, which ends with the readable manifest.

        `items` are the other objects, by their final names.
        """
        if not self.manifest.seek(0, os.SEEK_END):
            raise UsageError("an encrypted backup needs a manifest, and this one has none", "copy it to stdout instead")
        try:
            with naming_temporary_folder():
                store_record(self.manifest, archive_sizes(self._decrypted(items)), context)
                encrypted = self._encrypted()
                readable = self._readable(items, encrypted.tell())
            yield from self._map_copy()
        except FormatError as error:
            raise DamageError(f"the copy is damaged: {error}", "suspect the disk or memory, and run again") from None
        yield ENCRYPTED_MANIFEST_NAME, encrypted
        yield STORED_MANIFEST_NAME, readable

    def _map_copy(self) -> Iterator[tuple[str, IO[bytes]]]:
        log, record, nonce = self._map_log, self._record(), self.nonce.get()
        if not (log and log.seed is not None and record and record.map and nonce):
            return
        blocks = BlockEncoder(log.pieces())
        for name, content in encrypt_map(blocks, record.map, record, nonce, self._keyring, self._token):
            with failing_to("write to", folder := large_files_folder()):
                spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                spool.writelines(content)
            with spool:
                yield name, spool

    def _record(self) -> BackupRecord | None:
        self.manifest.seek(max(0, self.manifest.seek(0, os.SEEK_END) - MAX_ENDING_BYTES))
        return find_record(self.manifest.read())

    def _decrypted(self, items: Mapping[str, Item]) -> dict[str, Item]:
        """The objects' names and sizes as they would be without encryption.

        A header's length depends only on the object's name, so a new header is as long as the stored one.
        """
        return {
            plain: replace(item, size=plain_bytes(item.size - len(self.new_object(name)[0])))
            for name, item in items.items()
            if (plain := decrypted_name(name))
        }

    def _encrypted(self) -> IO[bytes]:
        header, payload = self.new_object(ENCRYPTED_MANIFEST_NAME)
        spool = new_spool()
        spool.write(header)
        for chunk in payload.encrypted(self._pieces()):
            spool.write(chunk)
        return spool

    def _readable(self, items: Mapping[str, Item], encrypted_bytes: int) -> IO[bytes]:
        """The manifest in plain text, with just what an incremental backup and a catalog need.

        That is the files' names and sizes, and the record.
        """
        system_id, spool = glimpse(next(self._pieces()), b"").system_id, new_spool()
        for piece in ManifestRewriter(ManifestEncoder(system_id), _without_checksum).pieces(self._pieces()):
            spool.write(piece)
        if record := self._record():
            encrypted = Encrypted(self._token, self._keyring.short_recipients, encrypted_bytes)
            add_record(spool, replace(record, encrypted=encrypted), archive_sizes(items))
        return spool

    def _pieces(self) -> Iterator[bytes]:
        self.manifest.seek(0)
        return iter(partial(self.manifest.read, MIB // 4), b"")


def _without_checksum(file: ManifestFile) -> ManifestFile | None:
    """A checksum would let anyone test a guess at a file's content."""
    return replace(file, algorithm="none", digest=b"") if is_listed(file.path) else None
