"""A prefix in a container of Azure Blob Storage."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from azure.core import MatchConditions
from azure.storage.blob import BlobBlock, BlobPrefix, StandardBlobTier

from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.names import is_backup_content, is_short_lived
from bbpipe.repository.stores.azure_account import AzureSettings
from bbpipe.repository.stores.azure_service import azure_service_for
from bbpipe.repository.stores.base import (
    AbsentError,
    Content,
    Item,
    LockedError,
    RemoteStore,
    Store,
    StoreError,
    UploadLimits,
    in_parallel,
    tolerating,
)
from bbpipe.repository.stores.connections import read_body_into
from bbpipe.repository.stores.outage import Result
from bbpipe.repository.stores.transfer import ViewStream, content_md5

AZURE_SCHEME = "az://"
MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 4 * MIB, 4000 * MIB
"""Azure takes smaller blocks too, but each costs a request."""
_NAME_IS_TAKEN = ("BlobAlreadyExists", "ConditionNotMet", "BlobImmutableDueToPolicy", "BlobImmutableDueToLegalHold")


def open_store(location: str, settings: Mapping[str, Any]) -> "BlobFolder":
    parts = location.removeprefix(AZURE_SCHEME).split("/")
    if any(not part or part.endswith(".") or "\\" in part for part in parts):
        raise UsageError(
            f"{location} has a doubled slash, a backslash, or a name that ends in a dot",
            "leave those out, since Azure would change them",
        )
    return BlobFolder(location, AzureSettings(**settings))


class BlobFolder(RemoteStore):
    """An upload is a blob's uncommitted blocks. Azure has no request that starts or aborts one."""

    may_be_immutable = True
    _file_word = "blob"

    def __init__(self, location: str, settings: AzureSettings) -> None:
        self.location = location
        self._settings = settings
        self._service = azure_service_for(settings)
        self.patience = self._service.patience
        self._downloader = self._service.downloader
        self.give_up_seconds = settings.retry_seconds + settings.timeout_seconds
        self._container, _, self._prefix = f"{location}/".removeprefix(AZURE_SCHEME).partition("/")

    def connect(self) -> None:
        self._service.client()

    def items(self, prefix: str = "") -> dict[str, Item]:
        return {
            self._name_of(blob): Item(blob.size, blob.last_modified.timestamp(), blob.blob_tier == "Archive")
            for blob in self._list(prefix)
            if not _is_folder(blob) and self._name_of(blob)
        }

    def folders(self) -> list[Store]:
        return list(self._folders(self._list()))

    def parent(self) -> "BlobFolder":
        return BlobFolder(self.location.rpartition("/")[0], self._settings) if self._prefix else self

    def child(self, name: str) -> "BlobFolder":
        return BlobFolder(f"{self.location}/{name}", self._settings)

    def put(self, name: str, content: Content) -> None:
        try:
            self._upload(name, content, overwrite=True)
        except LockedError:
            # If the answer to the first try was lost, the second meets the blob that the first has made.
            if not isinstance(content, bytes):
                content.seek(0)
                content = content.read()
            if self.get(name, len(content) + 1) != content:
                raise

    def put_if_absent(self, name: str, content: Content) -> bool:
        with tolerating(*_NAME_IS_TAKEN):
            self._upload(name, content, overwrite=False)
            return True
        return False

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(AbsentError):
                self._call("delete blob", name, lambda blob: blob.delete_blob())

    def remove_if_empty(self) -> None:
        """With a hierarchical namespace, a folder is a blob of its own. Azure lets it go only while it is empty."""
        parent, name = self.parent(), self.location.rpartition("/")[2]
        with suppress(StoreError):
            if self._prefix and _is_folder(parent._properties(name)) and not self._list():
                parent.remove([name])

    def lock_on(self, name: str) -> str | None:
        """This sees only the blob's own lock. A policy of the whole container shows only when a delete is refused."""
        with suppress(AbsentError):
            properties = self._properties(name)
            if properties.has_legal_hold:
                return "a legal hold"
            if (until := properties.immutability_policy.expiry_time) and until.timestamp() > time.time():
                return f"an immutability policy until {until:%Y-%m-%dT%H:%M:%SZ}"
        return None

    def upload_limits(self) -> UploadLimits:
        blocks = self._settings.max_blocks
        return UploadLimits(min_part_bytes=MIN_BLOCK_BYTES, max_parts=blocks, max_object_bytes=blocks * MAX_BLOCK_BYTES)

    def start_upload(self, name: str) -> str:
        return os.urandom(12).hex()

    def put_part(self, name: str, upload_id: str, number: int, content: bytes | memoryview) -> str:
        # All the ids of a blob's blocks must have one length.
        block_id, view = f"{upload_id}{number:06d}", memoryview(content)
        headers = {} if self._service.has_tls else {"Content-MD5": content_md5(view)}
        self._call(
            "put block",
            name,
            lambda blob: blob.stage_block(block_id, ViewStream(view), len(view), headers=dict(headers)),
        )
        return block_id

    def _join_parts(self, name: str, upload_id: str, receipts: Sequence[str]) -> int:
        blocks = list(map(BlobBlock, receipts))
        # An immutable blob refuses the retry of a request whose answer was lost. The size check decides.
        with suppress(LockedError):
            self._call(
                "put block list", name, lambda blob: blob.commit_block_list(blocks, standard_blob_tier=self._tier(name))
            )
        return int(self._properties(name).size)

    def abort_upload(self, name: str, upload_id: str) -> None:
        """Committing no blocks drops them all. The condition spares a blob that was completed after all."""
        with tolerating(*_NAME_IS_TAKEN):
            condition = MatchConditions.IfMissing
            self._call("put block list", name, lambda blob: blob.commit_block_list([], match_condition=condition))
            # The empty blob that this has made may be too young to go. It then goes with the rest of the backup.
            with suppress(LockedError):
                self.remove([name])

    def abort_uploads(self) -> None:
        for name in self._uploads():
            self.abort_upload(name, "")

    def folders_with_uploads(self) -> list[Store]:
        folders = self._folders(self._list(uncommitted=True))
        found = in_parallel(self, BlobFolder._uploads, folders)
        return [folder for folder, uploads in zip(folders, found, strict=True) if uploads]

    def _uploads(self) -> list[str]:
        """The names of the incomplete uploads. Azure lists such a blob only on request, and then as empty."""
        empty = (blob for blob in self._list(uncommitted=True) if not (_is_folder(blob) or blob.size))
        return [name for blob in empty if is_backup_content(name := self._name_of(blob))]

    def _download(self, name: str, offset: int, length: int | None) -> bytes:
        start = None if length is None else offset
        return self._call("get blob", name, lambda blob: b"".join(blob.download_blob(start, length).chunks()))

    def _download_into(self, name: str, offset: int, view: memoryview) -> int:
        size = 0

        def take_body(answer: Any) -> None:
            """The client then finds the body empty. It would have copied it three times."""
            nonlocal size
            if answer.http_response.status_code < 300:
                size = read_body_into(answer.http_response.internal_response.raw, view)

        self._call("get blob", name, lambda blob: blob.download_blob(offset, len(view), raw_response_hook=take_body))
        return size

    def _upload(self, name: str, content: Content, *, overwrite: bool) -> None:
        def upload(blob: Any) -> None:
            if isinstance(content, bytes):
                length = len(content)
            else:
                length = content.seek(0, os.SEEK_END)
                content.seek(0)
            options = {"standard_blob_tier": self._tier(name), "validate_content": not self._service.has_tls}
            blob.upload_blob(content, length=length, overwrite=overwrite, **options)

        self._call("put blob", name, upload)

    def _properties(self, name: str) -> Any:
        return self._call("get blob properties", name, lambda blob: blob.get_blob_properties())

    def _tier(self, name: str) -> StandardBlobTier | None:
        return StandardBlobTier(self._settings.tier) if self._settings.tier and not is_short_lived(name) else None

    def _list(self, start: str = "", *, uncommitted: bool = False) -> list[Any]:
        def walk(client: Any) -> list[Any]:
            container = client.get_container_client(self._container)
            details = ["metadata", "uncommittedblobs"] if uncommitted else ["metadata"]
            return list(container.walk_blobs(self._prefix + start or None, details))

        return self._service.request(f"list blobs failed for {self.location}/", walk)

    def _folders(self, listed: list[Any]) -> list["BlobFolder"]:
        names = (self._name_of(each).removesuffix("/") for each in listed if _is_folder(each))
        return [self.child(name) for name in dict.fromkeys(names) if name]

    def _call(self, operation: str, name: str, make: Callable[[Any], Result]) -> Result:
        """Make one request with a blob's client, and repeat it during an outage."""
        path = self._prefix + name
        return self._service.request(
            f"{operation} failed for {self.location}/{name}",
            lambda client: make(client.get_blob_client(self._container, path)),
        )

    def _name_of(self, listed: Any) -> str:
        return str(listed.name).removeprefix(self._prefix)


def _is_folder(listed: Any) -> bool:
    return isinstance(listed, BlobPrefix) or (listed.metadata or {}).get("hdi_isfolder") == "true"
