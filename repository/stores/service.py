"""What the clients of all remote stores share: how a request is repeated, and how its failure is reported."""

import ssl
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from bbpipe.pipeline.errors import UsageError
from bbpipe.repository.stores.base import StoreError
from bbpipe.repository.stores.deadline import Limit, TooSlow
from bbpipe.repository.stores.download import Downloader
from bbpipe.repository.stores.evidence import FalseAnswer, false_answer_hint
from bbpipe.repository.stores.outage import Patience, Result, Unavailable


class StoreService(ABC):
    """What all the prefixes of a run share. Any thread may use it, and so may a forked process."""

    def __init__(self, section: str, retry_seconds: float, timeout_seconds: float) -> None:
        self.patience = Patience(retry_seconds, section)
        self.downloader = Downloader()
        self._section = section
        self._limit = Limit(timeout_seconds)
        self._has_worked = False
        self._clients: dict[int, Any] = {}
        self._making_client = threading.Lock()

    def request(self, what: str, make: Callable[[Any], Result], *, is_lengthy: bool = False) -> Result:
        """Call `make` with the client, again and again during an outage. `what` begins the message of any error.

        `is_lengthy` says that the store may work on the request for minutes.

        Raises StoreError if the store refuses the request, and a plain RunError if the outage lasts too long.
        """

        def once() -> Result:
            client = self.client()
            try:
                with self._translated(what):
                    result = make(client)
            except StoreError as error:
                if self._has_worked and self._may_get_new_keys(client, error.code):
                    raise Unavailable(error, has_answered=True) from None
                raise
            self._has_worked = True
            return result

        return self.patience.repeat(once, self._limit.lengthy() if is_lengthy else self._limit)

    @abstractmethod
    def client(self) -> Any:
        """Return this process's client. It shares no connection with the process that this one was forked from."""

    @abstractmethod
    def _translated(self, what: str) -> AbstractContextManager[None]:
        """Turn what the client raises into a StoreError or, if it may pass, into Unavailable."""

    @abstractmethod
    def _may_get_new_keys(self, client: Any, code: str) -> bool:
        """After keys that did work were refused, look for new ones, and say whether to make the request again."""

    def _unanswered(self, message: str, cause: Exception, hint: str) -> Unavailable:
        """The outage for a request that the store has not answered. `hint` is for a cause that has no better one."""
        if isinstance(cause, TooSlow):
            hint = f"check the store, the network and what provides the keys, or raise {self._section}.timeout_seconds"
        elif isinstance(cause, FalseAnswer):
            hint = false_answer_hint(self._section)
        elif "CERTIFICATE_VERIFY_FAILED" in str(cause):
            hint = f"check the endpoint's host name; for a private certificate authority, set {self._section}.ca_file"
        return Unavailable(StoreError(message, hint), has_answered=False)


def trusted_by(ca_file: str | None, section: str) -> str | None:
    """Return the file, once it is seen to hold certificates. A client would take a bad one for a network error."""
    if ca_file is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
        except OSError as error:
            message = f"cannot use {section}.ca_file {ca_file}: {error.strerror}"
            raise UsageError(message, "name a file with the authority's certificate, in PEM form") from None
    return ca_file
