"""The places where backups are kept: local folders and S3."""

from stages.storage.base import S3_SCHEME, S3Settings, Store
from stages.storage.folder import Folder


def open_store(location: str, s3: S3Settings) -> Store:
    if location.startswith(S3_SCHEME):
        from stages.storage.s3 import Prefix

        return Prefix(location, s3)
    return Folder(location)
