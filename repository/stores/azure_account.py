"""Finds an Azure storage account and its credential, in the job's settings and the standard variables."""

import os
import re
from typing import Any

import msgspec

from bbpipe.pipeline.errors import UsageError, os_failure

KEYS_HINT = (
    "check AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with AZURE_STORAGE_KEY or "
    "AZURE_STORAGE_SAS_TOKEN, or the role of this host's identity"
)


class AzureSettings(msgspec.Struct, frozen=True, kw_only=True):
    account: str | None
    endpoint: str | None
    sas_file: str | None
    tier: str | None
    ca_file: str | None
    max_blocks: int
    timeout_seconds: float
    retry_seconds: float


def account_and_endpoint(account: str | None, endpoint: str | None) -> tuple[str | None, str | None]:
    """Fill in what the job does not set. As in Azure's own tools, a connection string replaces the other variables."""
    if fields := _connection_string():
        account = account or fields.get("accountname")
        protocol, suffix = fields.get("defaultendpointsprotocol", "https"), fields.get("endpointsuffix")
        composed = f"{protocol}://{account}.blob.{suffix}" if account and suffix else None
        return account, endpoint or fields.get("blobendpoint") or composed
    return account or _variable("ACCOUNT", "ACCOUNT_NAME"), endpoint or _variable("SERVICE_ENDPOINT")


def account_url(settings: AzureSettings) -> str:
    account, endpoint = account_and_endpoint(settings.account, settings.endpoint)
    if endpoint:
        if not re.fullmatch(r"https?://[^/\s]\S*", endpoint, re.IGNORECASE):
            raise UsageError("the Azure endpoint is not a URL", 'write it as "https://account.blob.core.windows.net"')
        return endpoint
    if not account:
        raise UsageError(
            "no Azure storage account is named", "set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING"
        )
    if not re.fullmatch(r"[a-z0-9]{3,24}", account):
        raise UsageError(
            "the Azure storage account's name is not valid", "give a name of 3 to 24 lower case letters and digits"
        )
    return f"https://{account}.blob.core.windows.net"


def explicit_credential(settings: AzureSettings) -> Any:
    """An account key or a SAS token, as the client takes them, or None if there is neither."""
    if settings.sas_file:
        return _read_token(settings.sas_file)
    if fields := _connection_string():
        key, token = fields.get("accountkey"), fields.get("sharedaccesssignature")
    else:
        key, token = _variable("KEY", "ACCOUNT_KEY", "ACCESS_KEY"), _variable("SAS_TOKEN")
    if not key:
        return token and _checked_token(token, "the SAS token")
    if not (account := account_and_endpoint(settings.account, settings.endpoint)[0]):
        raise UsageError("an Azure account key needs the account's name", "set AZURE_STORAGE_ACCOUNT")
    if not re.fullmatch(r"[A-Za-z0-9+/]+={0,2}", key) or len(key) % 4:
        raise UsageError("the Azure account key is mistyped or cut short", "copy all of it, with the = at its end")
    return {"account_name": account, "account_key": key}


def _connection_string() -> dict[str, str]:
    text = _variable("CONNECTION_STRING") or ""
    pairs = [field.strip().partition("=") for field in text.split(";") if field.strip()]
    fields = {name.lower(): value for name, _, value in pairs}
    if text and not (all(fields.values()) and fields.keys() & {"accountname", "blobendpoint"}):
        raise UsageError(
            "AZURE_STORAGE_CONNECTION_STRING has neither an AccountName nor a BlobEndpoint, or is malformed",
            "put it between quotes, since a shell ends a command at its first semicolon",
        )
    return fields


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}", "").strip() for name in names)), None)


def _read_token(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return _checked_token(file.read(1 << 16).strip(), path)
    except OSError as error:
        raise os_failure("read azure.sas_file", path, error, UsageError) from None


def _checked_token(token: str, where: str) -> str:
    if not re.fullmatch(r"\??([\w-]+=[!-~]*&)?sig=[!-~]+", token):
        raise UsageError(
            f"{where} is not of the form sv=...&sig=...", "give just the token, and quote it for the shell"
        )
    return token.removeprefix("?")
