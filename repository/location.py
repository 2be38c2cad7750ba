"""The places where backups are kept: local folders and S3."""

import posixpath

from bbpipe.pipeline.errors import UsageError
from bbpipe.repository.stores.base import S3_SCHEME, S3Settings, Store
from bbpipe.repository.stores.folder import Folder


def open_store(location: str, s3: S3Settings) -> Store:
    if not location.startswith(S3_SCHEME):
        return Folder(location)
    from bbpipe.repository.stores.s3 import Prefix

    # One store takes a//b for a/b, another for a place of its own, and a third refuses it. Only keys that are there
    # already show it to be a place of its own, and those must stay within reach.
    if (odd := _through_last_odd_part(location)) and not Prefix(odd, s3).holds_keys():
        bucket, _, prefix = location.removeprefix(S3_SCHEME).partition("/")
        plain = f"{S3_SCHEME}{bucket}/{posixpath.normpath('/' + prefix.lstrip('/'))[1:]}".rstrip("/")
        raise UsageError(f'{location} has a doubled slash, "." or ".." in it', f"write it as {plain}")
    return Prefix(location, s3)


def _through_last_odd_part(location: str) -> str | None:
    """For s3://bucket/a/./b that is s3://bucket/a/. and for a location without such a part, None."""
    parts = location.removeprefix(S3_SCHEME).split("/")
    while parts and parts[-1] not in ("", ".", ".."):
        parts.pop()
    return S3_SCHEME + "/".join(parts) if parts else None
