"""A prefix in an S3 bucket."""

import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, cast

from botocore.exceptions import ClientError

from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.repository.names import CLAIM_NAME, UNFINISHED_MANIFEST_NAME, is_backup_content, is_short_lived
from bbpipe.repository.stores.base import Content, Item, RemoteStore, Store, StoreError, UploadLimits, tolerating
from bbpipe.repository.stores.s3_locks import ObjectLocks
from bbpipe.repository.stores.s3_service import S3Settings, service_for
from bbpipe.repository.stores.s3_trailers import ALGORITHM, TrailedPart, is_trailer_checked
from bbpipe.repository.stores.transfer import ViewStream, content_md5

S3_SCHEME = "s3://"
MIN_PART_BYTES = 5 << 20
_ARCHIVE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
_DIRECTORY_BUCKET_ENDS = ("--x-s3", "--xa-s3")
"""Amazon reserves these for directory buckets and their access points."""
_NOT_FOUND = ("NoSuchKey", "NoSuchUpload", "NotFound", "404")
"""The codes for a missing object or upload. A missing bucket has another.

Some stores answer so to the removal of what is already gone, as a retry finds it if only the first answer was lost.
"""

_TRAILED = "crc32c "
"""Precedes the store's own id of an upload whose parts have trailers. Other processes than its starter send parts."""
_PAGE_MARKERS = {
    "list_objects_v2": ("ContinuationToken",),
    "list_multipart_uploads": ("KeyMarker", "UploadIdMarker"),
    "list_object_versions": ("KeyMarker", "VersionIdMarker"),
}


def open_store(location: str, settings: Mapping[str, Any]) -> "Prefix":
    own = dict(settings)
    as_of = own.pop("as_of", None)
    bucket, _, prefix = location.removeprefix(S3_SCHEME).partition("/")
    if bucket.endswith(_DIRECTORY_BUCKET_ENDS):
        raise UsageError(
            f"{bucket} is a directory bucket, which cannot list objects by the start of their names",
            "use a general purpose bucket",
        )
    profile = own.pop("profiles").get(bucket)
    own["storage_class"] = (own["storage_class"] or "").strip().upper() or None
    if own["kms_key"]:
        own["encryption"] = own["encryption"] or "aws:kms"
        if own["encryption"] == "AES256":
            raise UsageError('s3.kms_key is of no use with s3.encryption = "AES256"', "leave out one of the two")
    s3 = S3Settings(**own, profile=profile)
    if s3.storage_class in _ARCHIVE_CLASSES:
        raise UsageError(
            f"objects in {s3.storage_class} cannot be read, as the next backup or push must",
            'set s3.storage_class = "GLACIER_IR", and let a lifecycle rule archive the old ones',
        )
    if as_of:
        from bbpipe.repository.stores.s3_past import KnownPast, PastPrefix

        return PastPrefix(location, s3, KnownPast(as_of))
    # Some stores read a//b as a/b, some as a place of its own, and some refuse it. So such a location is accepted only
    # if keys already lie under it: they show that it is a place of its own, and they must stay within reach.
    if (odd := _through_last_odd_part(location)) and not Prefix(odd, s3).holds_keys():
        plain = f"{S3_SCHEME}{bucket}/{posixpath.normpath('/' + prefix.lstrip('/'))[1:]}".rstrip("/")
        raise UsageError(f'{location} has a doubled slash, "." or ".." in it', f"write it as {plain}")
    return Prefix(location, s3)


def _through_last_odd_part(location: str) -> str | None:
    """Cut the location after its last part that is empty, "." or "..". Return None if it has no such part.

    For example, "s3://bucket/a/./b" gives "s3://bucket/a/.".
    """
    parts = location.removeprefix(S3_SCHEME).split("/")
    while parts and parts[-1] not in ("", ".", ".."):
        parts.pop()
    return S3_SCHEME + "/".join(parts) if parts else None


class Prefix(RemoteStore):
    """The store for an S3 prefix.

    The location is taken letter for letter, as keys are: s3://bucket/ holds the keys that start with a slash.
    """

    # A claim that the first release has left lies under the name of the unfinished manifest.
    claim_names = (CLAIM_NAME, UNFINISHED_MANIFEST_NAME)
    may_ignore_conditions = True
    _file_word = "object"

    def __init__(self, location: str, settings: S3Settings) -> None:
        self.location = location
        self._settings = settings
        self._service = service_for(settings)
        self.patience = self._service.patience
        self._downloader = self._service.downloader
        self.give_up_seconds = settings.retry_seconds + settings.timeout_seconds
        self._bucket, _, self.prefix = f"{location}/".removeprefix(S3_SCHEME).partition("/")
        self._locks = ObjectLocks(self._call)
        self._checks_trailers: bool | None = False if settings.sign_parts else None
        """None until the store has been tried."""

    def connect(self) -> None:
        self._service.connect()

    def items(self, prefix: str = "") -> dict[str, Item]:
        return {
            name: item_of(each)
            for page in self._listing("list_objects_v2", prefix)
            for each in page.get("Contents", [])
            if (name := self._below(each["Key"]))
        }

    def folders(self) -> list[Store]:
        return list(self._folders_in(self._pages("list_objects_v2", self.prefix, Delimiter="/")))

    def parent(self) -> "Prefix":
        return self._at(self.location.rpartition("/")[0]) if self.prefix else self

    def child(self, name: str) -> "Prefix":
        return self._at(f"{self.location}/{name}")

    def holds_keys(self) -> bool:
        """Whether any key lies under this prefix, at any depth."""
        try:
            page = self._call("list_objects_v2", Prefix=self.prefix, MaxKeys=1)
        except StoreError as error:
            if not error.code.startswith("XMinioInvalid"):
                raise
            return False
        return any(each["Key"].startswith(self.prefix) for each in page.get("Contents", []))

    def put(self, name: str, content: Content) -> None:
        self._send("put_object", name, content, **self._for_new_object(name))

    def put_if_absent(self, name: str, content: Content) -> bool:
        if (is_made := self._put_on_condition(name, content)) is not None:
            return is_made
        if not self._service.has_told_of_conditions:
            self._service.has_told_of_conditions = True
            text = "this store has no conditional writes, so two runs into one prefix would collide"
            outlet.notice(text)
        if name in self.items(name):
            return False
        self.put(name, content)
        return True

    def refuses_taken_name(self, name: str, content: bytes) -> bool:
        return self._put_on_condition(name, content) is False

    def upload_limits(self) -> UploadLimits:
        max_parts, max_bytes = self._settings.max_parts, self._settings.max_object_size
        if max_bytes < MIN_PART_BYTES:
            raise UsageError("s3.max_object_size is smaller than one part", 'set at least "5MiB"')
        return UploadLimits(min_part_bytes=MIN_PART_BYTES, max_parts=max_parts, max_object_bytes=max_bytes)

    def start_upload(self, name: str) -> str:
        if self._checks_trailers:
            return _TRAILED + self._create_upload(name, ChecksumAlgorithm=ALGORITHM)
        is_trial = self._checks_trailers is None
        if is_trial and (upload_id := self._start_on_trial(name)):
            self._checks_trailers = True
            return _TRAILED + upload_id
        upload_id, self._checks_trailers = self._create_upload(name), False
        if is_trial:
            outlet.notice(
                f"the store has not shown that it checks a CRC32C, so {name} is sent with the slower SHA-256",
                "if it never does, set s3.sign_parts = true to skip the trial",
            )
        return upload_id

    def put_part(self, name: str, upload_id: str, number: int, content: bytes | memoryview) -> str:
        """The receipt is the part's ETag, and on a second line any checksum."""
        which: dict[str, Any] = {"UploadId": upload_id.removeprefix(_TRAILED), "PartNumber": number}
        if not upload_id.startswith(_TRAILED):
            return str(self._send("upload_part", name, cast(IO[bytes], ViewStream(content)), **which)["ETag"])
        part = TrailedPart(content)
        etag = self._call("upload_part", name, Body=part, **which)["ETag"]
        return f"{etag}\n{part.checksum}"

    def abort_uploads(self) -> None:
        for name, upload_id in self._uploads():
            if is_backup_content(name):
                self.abort_upload(name, upload_id)

    def abort_upload(self, name: str, upload_id: str) -> None:
        with tolerating(*_NOT_FOUND):
            self._call("abort_multipart_upload", name, UploadId=upload_id.removeprefix(_TRAILED))

    def folders_with_uploads(self) -> list[Store]:
        names = {name.partition("/")[0] for name, _ in self._uploads() if "/" in name}
        return [self.child(name) for name in sorted(names)]

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            with tolerating(*_NOT_FOUND):
                self._call("delete_object", name)

    def lock_on(self, name: str) -> str | None:
        """Deleting a locked object succeeds, but only hides it, and it is still paid for. So callers ask first."""
        with tolerating(*_NOT_FOUND):
            return self._locks.on(name)
        return None

    def _download(self, name: str, offset: int, length: int | None) -> bytes:
        span = {} if length is None else {"Range": f"bytes={offset}-{offset + length - 1}"}
        data: bytes = self._call("get_object", name, **span)["Body"]
        return data

    def _download_into(self, name: str, offset: int, view: memoryview) -> int:
        read = partial(self._service.ranges.read_into, which=self._object_named(name), offset=offset, view=view)
        return self._service.request(f"get object failed for {self.location}/{name}", read)

    def _object_named(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self.prefix + name}

    def _join_parts(self, name: str, upload_id: str, receipts: Sequence[str]) -> int:
        upload_id = upload_id.removeprefix(_TRAILED)
        parts = [
            {"PartNumber": number, **dict(zip(("ETag", "ChecksumCRC32C"), receipt.split("\n"), strict=False))}
            for number, receipt in enumerate(receipts, 1)
        ]
        # If the upload was completed but the answer was lost, the retry finds no upload. The size check decides.
        with tolerating(*_NOT_FOUND):
            self._call("complete_multipart_upload", name, UploadId=upload_id, MultipartUpload={"Parts": parts})
        with tolerating(*_NOT_FOUND):
            return int(self._call("head_object", name)["ContentLength"])
        raise RunError(
            f"the store has dropped the upload of {self.location}/{name}",
            "check that no lifecycle rule or other job aborts uploads this early, then run again",
        )

    def _create_upload(self, name: str, **arguments: Any) -> str:
        return str(self._call("create_multipart_upload", name, **self._for_new_object(name), **arguments)["UploadId"])

    def _start_on_trial(self, name: str) -> str | None:
        """Begin an upload for parts with trailers, and keep it only if the store is seen to check them."""
        try:
            upload_id = self._create_upload(name, ChecksumAlgorithm=ALGORITHM)
        except StoreError:
            return None
        # A store may fail on a trailer in ways that look like an outage, and that no waiting would end.
        with suppress(RunError), self.hurried():
            if is_trailer_checked(partial(self._refusal_of, name, upload_id)):
                return upload_id
        # Whatever upload is left open is aborted at the commit, or by the clean-up.
        with suppress(RunError), self.hurried():
            self.abort_upload(name, upload_id)
        return None

    def _refusal_of(self, name: str, upload_id: str, part: TrailedPart) -> str | None:
        """Send a first part, which the real one will replace. Give the code of any refusal, and do not repeat it."""

        def request(client: Any) -> str | None:
            part.seek(0)
            try:
                client.upload_part(
                    Bucket=self._bucket, Key=self.prefix + name, UploadId=upload_id, PartNumber=1, Body=part
                )
            except ClientError as error:
                return str(error.response.get("Error", {}).get("Code"))
            return None

        return self._service.request(f"upload part failed for {self.location}/{name}", request)

    def _at(self, location: str) -> "Prefix":
        return Prefix(location, self._settings)

    def _call(self, operation: str, name: str | None = None, **arguments: Any) -> Any:
        """Make one request, and repeat it during an outage. The body of the answer comes as bytes."""
        if name is not None:
            arguments["Key"] = self.prefix + name

        def request(client: Any) -> Any:
            if hasattr(arguments.get("Body"), "seek"):
                arguments["Body"].seek(0)
            answer = getattr(client, operation)(Bucket=self._bucket, **arguments)
            if "Body" in answer:
                answer["Body"] = answer["Body"].read()
            return answer

        what = f"{operation.replace('_', ' ')} failed for {self.location}/{name or ''}"
        return self._service.request(what, request, is_lengthy=operation == "complete_multipart_upload")

    def _send(self, operation: str, name: str, body: Content, **arguments: Any) -> Any:
        """Make a request that carries content.

        A bucket with Object Lock requires the content's MD5. That is slow to compute, so it is sent only once the store
        has asked for it.
        """
        if not self._service.sends_md5:
            try:
                return self._call(operation, name, Body=body, **arguments)
            except StoreError as error:
                if "content-md5" not in error.message.lower():
                    raise
                self._service.sends_md5 = True
        return self._call(operation, name, ContentMD5=content_md5(body), Body=body, **arguments)

    def _put_on_condition(self, name: str, content: Content) -> bool | None:
        """Whether the store has made the object. None if it says that it has no conditional writes."""
        try:
            self._send("put_object", name, content, IfNoneMatch="*", **self._for_new_object(name))
        except StoreError as error:
            if error.code not in ("PreconditionFailed", "NotImplemented"):
                raise
            return False if error.code == "PreconditionFailed" else None
        return True

    def _for_new_object(self, name: str) -> dict[str, str]:
        """The arguments that say how the store is to encrypt and keep a new object."""
        arguments = {
            "ServerSideEncryption": self._settings.encryption,
            "SSEKMSKeyId": self._settings.kms_key,
            "StorageClass": None if is_short_lived(name) else self._settings.storage_class,
        }
        return {key: value for key, value in arguments.items() if value}

    def _below(self, key: str) -> str:
        """Return the rest of the key after this prefix, or an empty string if the key lies elsewhere.

        A listing can hold such keys, since some stores list a/b when they are asked for a//b.
        """
        return key.removeprefix(self.prefix) if key.startswith(self.prefix) else ""

    def _uploads(self) -> list[tuple[str, str]]:
        """Return the name and id of each incomplete upload under this prefix."""
        try:
            pages = self._pages("list_multipart_uploads", self.prefix)
            # MinIO takes the prefix for a whole key, but does list all of a bucket's uploads.
            if pages[0]["ResponseMetadata"]["HTTPHeaders"].get("server", "").startswith("MinIO"):
                pages = self._pages("list_multipart_uploads", "")
        except StoreError as error:
            raise StoreError(error.message, "allow s3:ListBucketMultipartUploads") from None
        uploads = (upload for page in pages for upload in page.get("Uploads", []))
        return [(self._below(upload["Key"]), upload["UploadId"]) for upload in uploads]

    def _folders_in(self, pages: list[Any]) -> list["Prefix"]:
        names = [
            name.removesuffix("/")
            for page in pages
            for each in page.get("CommonPrefixes", [])
            if (name := self._below(each["Prefix"]))
        ]
        return [self.child(name) for name in dict.fromkeys(names)]

    def _listing(self, operation: str, start: str) -> list[Any]:
        """List what lies directly in this folder and starts so, with its restore status if the store gives that."""
        prefix = self.prefix + start
        if self._service.lists_restore_status:
            with tolerating("NotImplemented", "InvalidArgument", "InvalidRequest"):
                return self._pages(operation, prefix, Delimiter="/", OptionalObjectAttributes=["RestoreStatus"])
            self._service.lists_restore_status = False
        pages = self._pages(operation, prefix, Delimiter="/")
        if any(_is_archived(each) for page in pages for each in page.get("Contents") or page.get("Versions", [])):
            cause = "this store does not say which objects were brought back from an archive storage class"
            outlet.notice(f"{cause}, so those in {self.location} count as archived")
        return pages

    def _pages(self, operation: str, prefix: str, **arguments: Any) -> list[Any]:
        """Fetch every page of a listing. The client's own paginator would have to start over after a failed request."""
        pages = [self._call(operation, Prefix=prefix, **arguments)]
        earlier: list[dict[str, Any]] = []
        while pages[-1].get("IsTruncated"):
            markers = {name: value for name in _PAGE_MARKERS[operation] if (value := pages[-1].get(f"Next{name}"))}
            if not markers or markers in earlier:
                raise StoreError(
                    f"the listing of {self.location} is cut short, and the store does not give the rest",
                    "check the store, and any proxy before it",
                )
            earlier.append(markers)
            pages.append(self._call(operation, Prefix=prefix, **(arguments | markers)))
        return pages


def item_of(listed: dict[str, Any]) -> Item:
    return Item(listed["Size"], listed["LastModified"].timestamp(), _is_archived(listed))


def _is_archived(listed: dict[str, Any]) -> bool:
    is_brought_back = "RestoreExpiryDate" in listed.get("RestoreStatus", {})
    return listed.get("StorageClass") in _ARCHIVE_CLASSES and not is_brought_back
