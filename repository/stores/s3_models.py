"""Loads botocore's descriptions of S3 and its endpoints. Every job on S3 waits for them before its first request."""

import gzip
import os
from typing import Any

import msgspec
from botocore.loaders import JSONFileLoader, Loader, create_loader


def quick_loader(data_path: str | None) -> Any:
    """A session's "data_loader". It looks in the same folders as botocore's own, and takes half the time."""
    folders = create_loader(data_path).search_paths
    return _ModelLoader(folders, _ModelFiles(), include_default_search_paths=False)


class _ModelLoader(Loader):  # type: ignore[misc]
    def list_available_services(self, type_name: str) -> list[str]:
        """botocore would look into the folders of its hundreds of services, only to see whether it knows this one."""
        return [name for folder in self.search_paths if os.path.isdir(folder) for name in os.listdir(folder)]


class _ModelFiles(JSONFileLoader):  # type: ignore[misc]
    def load_file(self, file_path: str) -> Any:
        for path, opener in ((f"{file_path}.json", open), (f"{file_path}.json.gz", gzip.open)):
            if os.path.isfile(path):
                with opener(path, "rb") as file:
                    return msgspec.json.decode(file.read())
        return None
