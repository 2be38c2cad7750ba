"""Requests to an S3 service: its client, its retries, and what its errors mean."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any

import botocore.session
import msgspec
from botocore import exceptions
from botocore.config import Config
from botocore.handlers import add_expect_header
from botocore.parsers import ResponseParserError
from botocore.utils import parse_timestamp
from urllib3.exceptions import HTTPError

from bbpipe.pipeline.errors import UsageError
from bbpipe.repository.stores.base import AbsentError, ClosedError, StoreError
from bbpipe.repository.stores.connections import POOL_CLASSES
from bbpipe.repository.stores.deadline import TooSlow, holding, limited
from bbpipe.repository.stores.download import MAX_CONNECTIONS
from bbpipe.repository.stores.evidence import FalseAnswer, false_answer_hint
from bbpipe.repository.stores.outage import PASSING_STATUSES, Unavailable
from bbpipe.repository.stores.s3_evidence import demand_evidence
from bbpipe.repository.stores.s3_keys import TimedKeySource
from bbpipe.repository.stores.s3_models import quick_loader
from bbpipe.repository.stores.s3_ranges import RangeReader, leave_ranges_unsigned
from bbpipe.repository.stores.s3_trailers import announce_trailers
from bbpipe.repository.stores.service import StoreService, trusted_by

_NETWORK_HINT = "check the location, s3.endpoint and the network"
_KEYS_HINT = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, and the bucket's policy"
_HINTS = {
    "InvalidObjectState": "restore the backup's objects from the archive storage class first",
    "InvalidStorageClass": "set s3.storage_class to one that this store has",
    **dict.fromkeys(
        ["BadDigest", "InvalidDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"],
        "the content was damaged on its way: check this host's memory, the network and any proxy, then run again",
    ),
    "RequestTimeTooSkewed": "set this host's clock",
    "NoSuchBucket": "check the bucket's name and s3.endpoint, or create the bucket",
    **dict.fromkeys(["AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"], _KEYS_HINT),
    **dict.fromkeys(
        ["InvalidArgument", "InvalidPart", "EntityTooLarge"],
        "set s3.max_parts, s3.max_object_size and s3.encryption to what this store allows",
    ),
}
# The answer to HEAD has no body, and so only its status for a code.
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired", "400"}
_WITHDRAWN_CODES = {"InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch", "403"}
_PASSING_CODES = {
    # Another write to the key was under way. It may have failed, so this does not say that the name is taken.
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestTimeout",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
}
_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    HTTPError,
    ConnectionError,
    TimeoutError,
)


class S3Settings(msgspec.Struct, frozen=True, kw_only=True):
    endpoint: str | None
    region: str | None
    encryption: str | None
    kms_key: str | None
    storage_class: str | None
    ca_file: str | None
    profile: str | None
    sign_parts: bool
    max_parts: int
    max_object_size: int
    timeout_seconds: float
    retry_seconds: float


_ERRORS = {"NoSuchKey": AbsentError, "AccessDenied": ClosedError, "InvalidObjectState": ClosedError}


class Service(StoreService):
    def __init__(self, settings: S3Settings) -> None:
        super().__init__("s3", settings.retry_seconds, settings.timeout_seconds)
        self.lists_restore_status = True
        self.sends_md5 = False
        self.ranges = RangeReader()
        self.has_told_of_conditions = False
        self._settings = settings
        self._session: Any = None

    def connect(self) -> None:
        """Make this process's client now. In an outage, leave that to the first request, which waits it out."""
        with suppress(Unavailable), limited(self._limit):
            self.client()

    def client(self) -> Any:
        if client := self._clients.get(os.getpid()):
            return client
        with self._translated("cannot set up the S3 client"), holding(self._making_client):
            if inherited := self._clients.pop(os.getppid(), None):
                # A stage takes its supervisor's client, which is slow to make, but none of its connections.
                inherited._endpoint.http_session.close()
                self._clients[os.getpid()] = inherited
            if os.getpid() not in self._clients:
                self._session = self._session or _new_session(self._settings)
                self._clients[os.getpid()] = _new_client(self._session, self._settings)
            return self._clients[os.getpid()]

    def _may_get_new_keys(self, client: Any, code: str) -> bool:
        """The client renews keys whose end it knows. This is for those that some other program replaces in a file."""
        if code not in _EXPIRED_CODES | _WITHDRAWN_CODES:
            return False
        with self._translated("cannot renew the keys for S3"), holding(self._making_client):
            if self._clients[os.getpid()] is not client:
                return True
            old, session = self._session.get_credentials(), _new_session(self._settings)
            if old.method == "env":
                return False
            session.register_component("data_loader", self._session.get_component("data_loader"))
            if (new := session.get_credentials()) and new.get_frozen_credentials() != old.get_frozen_credentials():
                self._session, self._clients[os.getpid()] = session, _new_client(session, self._settings)
                return True
            # Temporary keys are worth waiting for, since their successors may be only a moment late.
            return bool(old.token) and code != "403"

    @contextmanager
    def _translated(self, what: str) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise _refusal(what, error.response) from None
        except exceptions.NoCredentialsError:
            raise StoreError(f"{what}: no credentials were found", _KEYS_HINT) from None
        except exceptions.ProfileNotFound as error:
            raise UsageError(f"{what}: {error}", "check AWS_PROFILE and s3.profiles") from None
        except (exceptions.CredentialRetrievalError, exceptions.PartialCredentialsError, RuntimeError) as error:
            # A RuntimeError is how the client says that renewed keys have expired too.
            if isinstance(error, RuntimeError) and "credentials" not in str(error):
                raise
            refusal = StoreError(f"{what}: {error}", "check the AWS profile, role or variables that provide the keys")
            raise (Unavailable(refusal, has_answered=True) if self._has_worked else refusal) from None
        except (TooSlow, FalseAnswer, *_BROKEN_CONNECTION) as error:
            # The client wraps what it does not know.
            wrapped = getattr(error, "kwargs", {}).get("error")
            cause = wrapped if isinstance(wrapped, TooSlow) else error
            raise self._unanswered(f"{what}: {cause}", cause, _NETWORK_HINT) from None
        except ResponseParserError:
            message = f"{what}: the answer is not the store's: it is not S3's XML"
            raise Unavailable(StoreError(message, false_answer_hint("s3")), has_answered=False) from None
        except exceptions.BotoCoreError as error:
            raise StoreError(f"{what}: {error}", _NETWORK_HINT) from None


@cache
def service_for(settings: S3Settings) -> Service:
    return Service(settings)


def _new_session(settings: S3Settings) -> Any:
    session = botocore.session.Session(profile=settings.profile)
    session.register_component("data_loader", quick_loader(session.get_config_variable("data_path")))
    _, region = _endpoint_and_region(session, settings)
    session.register_component("credential_provider", TimedKeySource(session, region))
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
    return session


def _parse_time(value: Any) -> Any:
    """The client's own parser tries many forms, and takes a tenth of a request's time, or most of a listing's."""
    with suppress(ValueError):
        if str(value).endswith(" GMT"):
            return parsedate_to_datetime(value)
        if str(value).endswith("Z"):
            return datetime.fromisoformat(value)
    return parse_timestamp(value)


def _endpoint_and_region(session: Any, settings: S3Settings) -> tuple[str | None, str | None]:
    if settings.profile:
        # What the job and the environment say is meant for the other buckets.
        profile = session.get_scoped_config()
        return profile.get("endpoint_url"), profile.get("region")
    return settings.endpoint, settings.region or os.environ.get("AWS_REGION")


def _new_client(session: Any, settings: S3Settings) -> Any:
    config = Config(
        # `Patience` does the retrying. The client's own retries count attempts and not time, tell the user nothing, and
        # do not cover a body that breaks off.
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=MAX_CONNECTIONS,
        # Many stores refuse the newer checksum headers. The signature covers the content's SHA-256 instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    endpoint, region = _endpoint_and_region(session, settings)
    if settings.profile:
        config = config.merge(Config(ignore_configured_endpoint_urls=True))
    try:
        client = session.create_client(
            "s3", region, endpoint_url=endpoint, verify=trusted_by(settings.ca_file, "s3"), config=config
        )
    except ValueError:
        raise UsageError("the S3 endpoint is not a URL", 'write it as "https://s3.example.com:9000"') from None
    # The client has no setting for its connections. These keep the deadlines, and know when to send "Expect".
    client._endpoint.http_session._pool_classes_by_scheme.update(POOL_CLASSES)
    client.meta.events.unregister("before-call.s3", add_expect_header)
    announce_trailers(client)
    leave_ranges_unsigned(client)
    demand_evidence(client)
    return client


def _refusal(what: str, response: dict[str, Any]) -> StoreError | Unavailable:
    status, details = response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {})
    code = details.get("Code") or str(status)
    message = f"{what}: {code}: {details.get('Message', '')}"
    error = _ERRORS.get(code, StoreError)(message, _HINTS.get(code, "check the store, then run again"))
    error.code = code
    if status in PASSING_STATUSES or code in _PASSING_CODES:
        return Unavailable(error, has_answered=True)
    return error
