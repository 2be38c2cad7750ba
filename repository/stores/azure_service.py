"""Requests to Azure Blob Storage: its client, its retries, and what its errors mean."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from azure.core import exceptions
from azure.core.credentials import AzureSasCredential
from azure.core.pipeline.transport import RequestsTransport
from azure.storage.blob import BlobServiceClient
from requests import RequestException, Session
from requests.adapters import HTTPAdapter
from urllib3 import ProxyManager
from urllib3.exceptions import HTTPError

from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.stores.azure_account import KEYS_HINT, AzureSettings, account_url, explicit_credential
from bbpipe.repository.stores.azure_evidence import check_answer
from bbpipe.repository.stores.base import AbsentError, ClosedError, LockedError, StoreError
from bbpipe.repository.stores.connections import POOL_CLASSES
from bbpipe.repository.stores.deadline import TooSlow, current_limit, within
from bbpipe.repository.stores.download import MAX_CONNECTIONS, RANGE_BYTES
from bbpipe.repository.stores.evidence import FalseAnswer
from bbpipe.repository.stores.outage import PASSING_STATUSES, Unavailable
from bbpipe.repository.stores.service import StoreService, trusted_by

_NETWORK_HINT = "check the account's name, azure.endpoint and the network"
_REFUSED_KEYS = ("AuthenticationFailed", "AuthorizationFailure", "InvalidAuthenticationInfo")
_HINTS = {
    "ContainerNotFound": "check the container's name, or create the container",
    "BlobArchived": "rehydrate the backup's blobs from the archive tier first",
    "InvalidBlockList": "check that no other job writes or removes blobs there, then run again",
    **dict.fromkeys([*_REFUSED_KEYS, "AuthorizationPermissionMismatch", "NoAuthenticationInformation"], KEYS_HINT),
}
_SIGNATURE = re.compile(r"sig=[^&\s'\"]+", re.IGNORECASE)


_ERRORS = {
    "BlobNotFound": AbsentError,
    "BlobArchived": ClosedError,
    "BlobBeingRehydrated": ClosedError,
    "AuthorizationPermissionMismatch": ClosedError,
    "AuthorizationResourceTypeMismatch": ClosedError,
    "BlobImmutableDueToPolicy": LockedError,
    "BlobImmutableDueToLegalHold": LockedError,
}


class _Adapter(HTTPAdapter):
    """Carries every request of the client, within its deadline, and lets no answer through without evidence."""

    def init_poolmanager(self, *args: Any, **options: Any) -> None:
        super().init_poolmanager(*args, **options)
        self.poolmanager.pool_classes_by_scheme = POOL_CLASSES

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **options)
        # A SOCKS proxy needs connections of its own kind.
        if isinstance(manager, ProxyManager):
            manager.pool_classes_by_scheme = POOL_CLASSES
        return manager

    def send(self, request: Any, *args: Any, **options: Any) -> Any:
        response = super().send(request, *args, **options)
        try:
            check_answer(request, response)
        except FalseAnswer:
            response.close()
            raise
        return response


class _TimedLogin:
    """Gets a login's tokens in bounded time."""

    def __init__(self, credential: Any) -> None:
        self._credential = credential

    def get_token(self, *scopes: str, **options: Any) -> Any:
        return self._in_time(lambda: self._credential.get_token(*scopes, **options))

    def get_token_info(self, *scopes: str, **options: Any) -> Any:
        return self._in_time(lambda: self._credential.get_token_info(*scopes, **options))

    def _in_time(self, get: Callable[[], Any]) -> Any:
        return within(current_limit().keys_seconds, "getting a token", get)


class AzureService(StoreService):
    def __init__(self, settings: AzureSettings) -> None:
        super().__init__("azure", settings.retry_seconds, settings.timeout_seconds)
        self._settings = settings
        self._url = account_url(settings)
        self._credential = explicit_credential(settings)
        self.has_tls = self._url.lower().startswith("https:")

    def client(self) -> Any:
        with self._making_client:
            if os.getpid() not in self._clients:
                self._clients[os.getpid()] = self._new_client()
            return self._clients[os.getpid()]

    def _may_get_new_keys(self, client: Any, code: str) -> bool:
        """The token has expired, and whoever renews its file may be a moment late."""
        if not (self._settings.sas_file and code in _REFUSED_KEYS):
            return False
        # The file may be half written. The next try reads it again.
        with suppress(UsageError):
            self._credential = explicit_credential(self._settings)
            client.credential.update(self._credential)
        return True

    def _new_client(self) -> Any:
        settings, credential, session = self._settings, self._credential, Session()
        if isinstance(credential, str):
            credential = AzureSasCredential(credential)
        elif not credential and "sig=" not in self._url:
            credential = self._credential_chain()
        for scheme in ("http://", "https://"):
            session.mount(scheme, _Adapter(pool_maxsize=MAX_CONNECTIONS))
        transport = RequestsTransport(
            session=session,
            connection_timeout=settings.timeout_seconds,
            read_timeout=settings.timeout_seconds,
            connection_verify=trusted_by(settings.ca_file, "azure") or True,
            connection_data_block_size=MIB,
        )
        try:
            # `Patience` does the retrying. A range that is larger than a chunk would be cut up and joined again.
            return BlobServiceClient(
                self._url, credential, transport=transport, retry_total=0, max_chunk_get_size=RANGE_BYTES
            )
        except ValueError as error:
            raise UsageError(f"cannot set up the Azure client: {_first_line(error)}", KEYS_HINT) from None

    def _credential_chain(self) -> Any:
        if not self.has_tls:
            raise UsageError("there is no key or SAS token for Azure, and a login's token needs HTTPS", KEYS_HINT)
        from azure.identity import DefaultAzureCredential

        return _TimedLogin(DefaultAzureCredential())

    @contextmanager
    def _translated(self, what: str) -> Iterator[None]:
        try:
            yield
        except (TooSlow, FalseAnswer) as error:
            raise self._unanswered(f"{what}: {error}", error, _NETWORK_HINT) from None
        except (exceptions.AzureError, RequestException, HTTPError, ConnectionError, TimeoutError) as error:
            response = getattr(error, "response", None)
            if response is not None and response.status_code >= 300:
                raise _refusal(what, error, response) from None
            if isinstance(error, exceptions.ClientAuthenticationError):
                refusal = StoreError(f"{what}: {_first_line(error)}", KEYS_HINT)
                raise (Unavailable(refusal, has_answered=True) if self._has_worked else refusal) from None
            raise self._unanswered(f"{what}: {_first_line(error)}", error, _NETWORK_HINT) from None


@cache
def azure_service_for(settings: AzureSettings) -> AzureService:
    # The client would print warnings of its own, beside the errors that it raises.
    logging.getLogger("azure").addHandler(logging.NullHandler())
    return AzureService(settings)


def _refusal(what: str, cause: Exception, response: Any) -> StoreError | Unavailable:
    code = response.headers.get("x-ms-error-code") or str(response.status_code)
    message = f"{what}: {code}: {_first_line(cause)}"
    error = _ERRORS.get(code, StoreError)(message, _HINTS.get(code, "check the store, then run again"))
    error.code = code
    is_passing = response.status_code in PASSING_STATUSES or code == "Md5Mismatch"
    return Unavailable(error, has_answered=True) if is_passing else error


def _first_line(error: Exception) -> str:
    """The first line of an error's text, without the signature of any SAS token in a URL there."""
    return _SIGNATURE.sub("sig=...", str(error).strip().partition("\n")[0])
