"""Holds each answer to an S3 request against what a store would have said.

Most stores mark every answer with a request id. Some, such as Cloudflare R2, do not, and a proxy may strip it. So an
answer with no mark counts too if its XML or its ETag is S3's. If it has neither, a second request must bear it out.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote, unquote_plus

from botocore.exceptions import ClientError

from bbpipe.repository.stores.evidence import FalseAnswer, check_download, root_of
from bbpipe.repository.stores.outage import PASSING_STATUSES

_MARKS = ("x-amz-request-id", "x-amz-id-2", "x-guploader-uploadid")
_ETAG = re.compile(r'"?[0-9a-fA-F]{32}(-\d+)?"?')
_DOCUMENTS = {
    "ListObjectsV2": ("ListBucket", "Name"),
    "ListObjectVersions": ("ListVersions", "Name"),
    "ListMultipartUploads": ("ListMultipartUploads", None),
    "ListParts": ("ListParts", None),
    "CreateMultipartUpload": ("InitiateMultipartUpload", "UploadId"),
    # Ceph may leave this answer's ETag empty.
    "CompleteMultipartUpload": ("CompleteMultipartUpload", "Key"),
}
"""For an operation, how the name of its answer's root begins, and a field that the answer must have."""
_SETTINGS = ("VersioningConfiguration", "ObjectLockConfiguration", "Retention", "LegalHold")
_GONE_CODES = ("NoSuchKey", "NoSuchVersion", "NoSuchUpload")
_ALIAS = re.compile(r":|(-s3alias|--ol-s3|--op-s3|\.mrap)$")
"""An access point, or a bucket with its tenant's name. The store lists it under another name."""


def demand_evidence(client: Any) -> None:
    """Make every operation of the client raise FalseAnswer for an answer without evidence."""
    client.meta.events.register("provide-client-params.s3", _note_request)
    client.meta.events.register("response-received.s3", partial(_check, client))


def check_object_body(status: int, headers: Mapping[str, str], body: Any, asked_range: str | None) -> None:
    """Judge an answer to GetObject that claims success. If it is false, its body is closed."""
    try:
        _check_object(status, headers, is_marked=_is_marked(headers))
        check_download(status, asked_range, headers)
    except FalseAnswer:
        body.close()
        raise


def _is_marked(headers: Mapping[str, str]) -> bool:
    return any(mark in headers for mark in _MARKS)


def _note_request(params: dict[str, Any], model: Any, context: dict[str, Any], **_: Any) -> None:
    context["bbpipe"] = model.name, dict(params)


def _check(client: Any, response_dict: Any, parsed_response: Any, context: dict[str, Any], **_: Any) -> None:
    if response_dict is None:
        return
    operation, asked = context["bbpipe"]
    status, headers, body = response_dict["status_code"], response_dict["headers"], response_dict["body"]
    is_marked = _is_marked(headers)
    if status in PASSING_STATUSES:
        return
    if operation == "GetObject" and status < 300:
        check_object_body(status, headers, body, asked.get("Range"))
    elif root_of(body) == "Error" and parsed_response.get("Error", {}).get("Code"):
        # An error may also come with a 200, which the client then treats as a 500.
        if parsed_response["Error"]["Code"] == "NoSuchKey" and "Key" not in asked:
            raise FalseAnswer(status, "it takes the bucket's name for a key")
    elif status >= 300:
        if not (is_marked or (operation == "HeadObject" and _ask_again(client, asked)[0] == status)):
            raise FalseAnswer(status, "it has neither an S3 error code nor a request id")
    elif operation in _DOCUMENTS:
        _check_document(status, operation, body, parsed_response)
        if operation in ("ListObjectsV2", "ListObjectVersions"):
            _check_listing(status, asked, parsed_response)
    elif operation in ("PutObject", "UploadPart", "HeadObject"):
        _check_object(status, headers, is_marked=is_marked)
        if status != 200 or root_of(body).lower() == "html" or (operation != "HeadObject" and not headers.get("etag")):
            raise FalseAnswer(status, "it is no receipt for an object")
    elif operation in ("DeleteObject", "AbortMultipartUpload"):
        if not ((is_marked and not body.strip()) or _ask_again(client, asked)[1] in _GONE_CODES):
            raise FalseAnswer(status, "what it should have removed is still there")
    elif not (is_marked or root_of(body) in _SETTINGS or b"http://s3.amazonaws.com/doc/" in body):
        raise FalseAnswer(status, "it has no request id")


def _check_object(status: int, headers: Mapping[str, str], *, is_marked: bool) -> None:
    etag = headers.get("etag", "")
    if is_marked:
        # An object that came into SeaweedFS or a gateway by another way may have no ETag.
        if "etag" not in headers and "last-modified" not in headers:
            raise FalseAnswer(status, "it has no ETag")
    elif not _ETAG.fullmatch(etag.removeprefix("W/")) or headers.get("content-type", "").startswith("text/html"):
        raise FalseAnswer(status, "it has neither an object's ETag nor a request id")


def _check_document(status: int, operation: str, body: bytes, parsed: Mapping[str, Any]) -> None:
    root, field = _DOCUMENTS[operation]
    if not root_of(body).startswith(root):
        raise FalseAnswer(status, f"it is no {root}Result")
    if "Error" in parsed or (field and parsed.get(field) in (None, "")):
        raise FalseAnswer(status, f"its {root}Result is not whole")


def _check_listing(status: int, asked: Mapping[str, Any], parsed: Mapping[str, Any]) -> None:
    bucket, prefix = asked["Bucket"], parsed.get("Prefix", "")
    if parsed["Name"].lower() != bucket.lower() and not _ALIAS.search(bucket):
        raise FalseAnswer(status, "it lists another bucket")
    # Stores differ in whether and how they encode the prefix, and some tidy its slashes.
    if _parts(asked.get("Prefix", "")) not in map(_parts, (prefix, unquote(prefix), unquote_plus(prefix))):
        raise FalseAnswer(status, "it lists another prefix")
    if "IsTruncated" not in parsed and (parsed.get("NextContinuationToken") or parsed.get("NextKeyMarker")):
        raise FalseAnswer(status, "it does not say that it is cut short")


def _parts(prefix: str) -> list[str]:
    return [part for part in prefix.split("/") if part]


def _ask_again(client: Any, asked: Mapping[str, Any]) -> tuple[int, str]:
    """Ask for the same object or upload in a way whose answer has a body. Return its status and its error code."""
    same = {name: asked[name] for name in ("Bucket", "Key", "VersionId", "UploadId") if name in asked}
    try:
        if "UploadId" not in same:
            client.get_object(**same, Range="bytes=0-0")["Body"].read()
        elif not client.list_parts(**same, MaxParts=1).get("Parts"):
            # SeaweedFS lists an upload that is gone as one without parts.
            return 404, "NoSuchUpload"
    except ClientError as error:
        return error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code", "")
    return 200, ""
