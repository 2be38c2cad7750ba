"""Opens the locations that a job names."""

from msgspec.structs import asdict

from bbpipe.config import S3
from bbpipe.repository.location import open_store
from bbpipe.repository.stores.base import S3Settings, Store


def store_at(location: str, s3: S3) -> Store:
    return open_store(location, S3Settings(**asdict(s3)))
