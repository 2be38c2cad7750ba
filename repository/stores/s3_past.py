"""A prefix in a versioned S3 bucket, as it was at an earlier time."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from bbpipe.pipeline.errors import RunError, UsageError, spell
from bbpipe.repository.stores.base import AbsentError, Item, Store, StoreError, in_parallel
from bbpipe.repository.stores.s3 import Prefix, item_of
from bbpipe.repository.stores.s3_service import S3Settings

_POLICY_HINT = "allow s3:GetBucketVersioning, s3:ListBucketVersions and s3:GetObjectVersion"


@dataclass
class KnownPast:
    """What the prefixes of one bucket have learnt of one moment. None of it can change."""

    moment: datetime
    is_versioned: bool = False
    version_ids: dict[str, str] = field(default_factory=dict)
    """By key."""
    held_keys: dict[str, bool] = field(default_factory=dict)
    """For a prefix, whether any object lay under it."""


class PastPrefix(Prefix):
    """Each key stands for its last version that is no later than the moment, unless that is a delete marker."""

    is_past = True

    def __init__(self, location: str, settings: S3Settings, past: KnownPast) -> None:
        super().__init__(location, settings)
        self._past = past

    def items(self, prefix: str = "") -> dict[str, Item]:
        versions = self._versions_in(self._history(prefix))
        return {self._below(each["Key"]): item_of(each) for each in versions}

    def folders(self) -> list[Store]:
        """The store also lists the folders that were made later, or emptied earlier."""
        folders = self._folders_in(self._history())
        held = in_parallel(self, lambda folder: folder.holds_keys(), folders)
        return [folder for folder, holds_keys in zip(folders, held, strict=True) if holds_keys]

    def holds_keys(self) -> bool:
        if self.prefix not in self._past.held_keys:
            pages = self._history()
            inner = (each.holds_keys() for each in reversed(self._folders_in(pages)))
            self._past.held_keys[self.prefix] = bool(self._versions_in(pages)) or any(inner)
        return self._past.held_keys[self.prefix]

    def _at(self, location: str) -> "PastPrefix":
        return PastPrefix(location, self._settings, self._past)

    def _call(self, operation: str, name: str | None = None, **arguments: Any) -> Any:
        """All requests but those of `_download_into` come through here, so none can write, or read the present."""
        if operation == "get_object" and name is not None:
            arguments["VersionId"] = self._version_id(name)
        elif operation not in ("list_object_versions", "get_bucket_versioning"):
            hint = f"leave out {spell('s3.as_of')}"
            raise RunError(f"{self.location} cannot be changed as it was at an earlier time", hint)
        with _hinting_at_policy():
            return super()._call(operation, name, **arguments)

    def _download_into(self, name: str, offset: int, view: memoryview) -> int:
        with _hinting_at_policy():
            return super()._download_into(name, offset, view)

    def _object_named(self, name: str) -> dict[str, str]:
        return super()._object_named(name) | {"VersionId": self._version_id(name)}

    def _version_id(self, name: str) -> str:
        key = self.prefix + name
        if key not in self._past.version_ids and name not in self.items(name):
            raise AbsentError(f"{self.location}/{name} was not there at {self._past.moment}")
        return self._past.version_ids[key]

    def _history(self, start: str = "") -> list[Any]:
        """List every version directly in this folder whose name starts so."""
        if not self._past.is_versioned:
            # A bucket whose versioning is suspended still has its earlier versions.
            if not self._call("get_bucket_versioning").get("Status"):
                raise UsageError(
                    f"the bucket of {self.location} keeps no versions, so it cannot be read as it was earlier",
                    f"leave out {spell('s3.as_of')}",
                )
            self._past.is_versioned = True
        return self._listing("list_object_versions", start)

    def _versions_in(self, pages: list[Any]) -> list[Any]:
        """Pick the versions that were current at the moment, and note their ids."""
        versions, markers = self._until_moment(pages, "Versions"), self._until_moment(pages, "DeleteMarkers")
        current = [
            each[0] for key, each in versions.items() if not (markers[key] and self._hides(markers[key][0], each[0]))
        ]
        self._past.version_ids.update((each["Key"], each["VersionId"]) for each in current)
        return current

    def _until_moment(self, pages: list[Any], kind: str) -> dict[str, list[Any]]:
        """For each key, the entries of that kind which were there by then. The store lists the newest first."""
        entries = defaultdict(list)
        for page in pages:
            for each in page.get(kind, []):
                if each["LastModified"] <= self._past.moment and self._below(each["Key"]):
                    entries[each["Key"]].append(each)
        return entries

    def _hides(self, marker: Any, version: Any) -> bool:
        """Whether the delete marker came after the version."""
        if marker["LastModified"] != version["LastModified"]:
            return bool(marker["LastModified"] > version["LastModified"])
        if marker["IsLatest"] or version["IsLatest"]:
            return bool(marker["IsLatest"])
        # Amazon gives only whole seconds, and the client sorts markers and versions into two lists. So ask for what
        # the store lists after the marker, which is what came before it.
        key = marker["Key"]
        pages = self._pages("list_object_versions", key, KeyMarker=key, VersionIdMarker=marker["VersionId"])
        earlier = (each for page in pages for each in page.get("Versions", []) if each["Key"] == key)
        return any(each["VersionId"] == version["VersionId"] for each in earlier)


@contextmanager
def _hinting_at_policy() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        if error.code != "AccessDenied":
            raise
        raise type(error)(error.message, _POLICY_HINT) from None
