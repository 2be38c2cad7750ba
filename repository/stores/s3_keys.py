"""Gets the keys for S3 from the client's usual sources, in bounded time."""

import subprocess
from collections.abc import Callable
from typing import Any

import msgspec
from botocore.credentials import RefreshableCredentials, create_credential_resolver
from botocore.exceptions import CredentialRetrievalError

from bbpipe.repository.stores.deadline import TooSlow, current_limit, limited, within

_KILLING_SECONDS = 1.0
"""The wait for keys outlasts their program by this much, so that old keys that are still good can be used."""


class TimedKeySource:
    """It takes the place of a session's "credential_provider"."""

    def __init__(self, session: Any, region: str | None) -> None:
        self._session = session
        self._region = region

    def load_credentials(self) -> Any:
        resolver = create_credential_resolver(self._session, region_name=self._region)
        resolver.get_provider("custom-process")._popen = _KeyProgram
        keys = _in_time(resolver.load_credentials)
        return _RenewedKeys(keys) if isinstance(keys, RefreshableCredentials) else keys


class _RenewedKeys:
    """Temporary keys, which the client renews when it comes to sign a request."""

    def __init__(self, keys: Any) -> None:
        self._keys = keys

    def get_frozen_credentials(self) -> Any:
        keys = self._keys
        return _in_time(keys.get_frozen_credentials) if keys.refresh_needed() else keys.get_frozen_credentials()

    def get_deferred_property(self, name: str) -> Callable[[], Any]:
        return lambda: getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        # To read one of these from the keys themselves would renew them too.
        is_part = name in ("access_key", "secret_key", "token", "account_id")
        return getattr(self.get_frozen_credentials() if is_part else self._keys, name)


class _KeyProgram(subprocess.Popen[bytes]):
    """A profile's credential_process. It is killed if it hangs, or each attempt would leave one behind."""

    def communicate(self, input: Any = None, timeout: float | None = None) -> tuple[bytes, bytes]:
        seconds = current_limit().keys_seconds
        try:
            printed, said = super().communicate(input, seconds)
        except subprocess.TimeoutExpired:
            with self:
                self.kill()
            raise TooSlow(f"timed out after {seconds:g} s in getting the keys from credential_process") from None
        try:
            if not self.returncode:
                msgspec.json.decode(printed, type=dict)
        except (msgspec.DecodeError, UnicodeDecodeError):
            # The client would let its own parser's error through. What was printed may hold a part of a key.
            raise CredentialRetrievalError(provider="credential_process", error_msg="it gave no JSON object") from None
        return printed, said


def _in_time(get: Callable[[], Any]) -> Any:
    limit = current_limit()

    def work() -> Any:
        with limited(limit):
            return get()

    return within(limit.keys_seconds + _KILLING_SECONDS, "getting the keys", work)
