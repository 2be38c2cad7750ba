"""Finds out whether Object Lock protects an object, with whatever the keys may ask."""

import time
from collections.abc import Callable
from typing import Any

from bbpipe.repository.stores.base import StoreError, tolerating

_HAS_NONE = (
    "NoSuchObjectLockConfiguration",
    "ObjectLockConfigurationNotFoundError",
    "InvalidRequest",
    "NotImplemented",
)
"""The answers for an object without that kind of lock, and for a bucket or a store without Object Lock."""


class ObjectLocks:
    """An object's headers show its locks only to keys that may ask for them, and give no sign of leaving them out.

    So their silence counts only once the store has answered those questions for an object of the same folder.
    """

    def __init__(self, call: Callable[..., Any]) -> None:
        """`call` takes an operation and perhaps an object's name, and makes that request."""
        self._call = call
        self._headers_tell_all = False

    def on(self, name: str) -> str | None:
        """Say what locks the object. Raises StoreError if these keys cannot find that out."""
        head = self._call("head_object", name)
        lock = _in_words(head.get("ObjectLockLegalHoldStatus"), head.get("ObjectLockRetainUntilDate"))
        # Only a versioned bucket can have locks.
        if lock or self._headers_tell_all or "VersionId" not in head:
            return lock
        try:
            hold = self._ask("get_object_legal_hold", name).get("LegalHold", {})
            retention = self._ask("get_object_retention", name).get("Retention", {})
            lock = _in_words(hold.get("Status"), retention.get("RetainUntilDate"))
        except StoreError as error:
            if error.code != "AccessDenied":
                raise
            if self._bucket_may_lock():
                raise StoreError(
                    f"nothing is removed that may be locked, and these keys cannot see locks: {error.message}",
                    "allow s3:GetObjectRetention and s3:GetObjectLegalHold",
                ) from None
        self._headers_tell_all = not lock
        return lock

    def _bucket_may_lock(self) -> bool:
        with tolerating("AccessDenied"):
            return bool(self._ask("get_object_lock_configuration").get("ObjectLockConfiguration"))
        return True

    def _ask(self, operation: str, name: str | None = None) -> Any:
        with tolerating(*_HAS_NONE):
            return self._call(operation, name)
        return {}


def _in_words(legal_hold: str | None, until: Any) -> str | None:
    if legal_hold == "ON":
        return "a legal hold"
    return f"Object Lock until {until:%Y-%m-%dT%H:%M:%SZ}" if until and until.timestamp() > time.time() else None
