"""A container's immutability policy, which Azurite lacks, as the `choose` of a relay."""

import itertools
from urllib.parse import unquote, urlsplit

from harness.azure import ACCOUNT, CONTAINER, AzureServer


class ImmutabilityPolicy:
    """No blob may ever be overwritten, and none may be removed until it is old enough.

    Blobs come of age in the order in which they were written, when the test lets them.
    """

    def __init__(self, server: AzureServer) -> None:
        self._server = server
        self._ticks = itertools.count(1)
        self._written: dict[str, int] = {}
        self._free_through = -1

    def __call__(self, method: str, path: str) -> str | None:
        if method not in ("PUT", "DELETE"):
            return None
        name = unquote(urlsplit(path).path).removeprefix(f"/{ACCOUNT}/{CONTAINER}/")
        if not self._server.container.get_blob_client(name).exists():
            if method == "PUT":
                self._written[name] = next(self._ticks)
            return None
        return "immutable" if method == "PUT" or self._written.get(name, 0) > self._free_through else None

    def age(self, through: str | None = None) -> None:
        """Let time pass until the blob at that location is old enough to go, or else until all are."""
        name = through and through.removeprefix(f"az://{CONTAINER}/")
        self._free_through = self._written[name] if name else next(self._ticks)
