"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback."""

import subprocess
import uuid
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from azure.core.exceptions import AzureError
from azure.storage.blob import BlobServiceClient, generate_container_sas
from requests import Session
from requests.adapters import HTTPAdapter

from harness.account import scratch_dir
from harness.certificates import Certificates
from harness.ports import reserve_port
from harness.postgres import tools_dir
from harness.waiting import wait_until

ACCOUNT, CONTAINER = "throwaway", "backups"
ACCOUNT_KEY = b64encode(b"a throwaway key for the emulator").decode()


def find_azurite() -> list[Path] | None:
    """The command that starts it."""
    command = [tools_dir() / "nodejs-22/bin/node", tools_dir() / "azurite-3.37.0/node_modules/.bin/azurite-blob"]
    return command if all(each.exists() for each in command) else None


@dataclass(frozen=True)
class AzureServer:
    """It has the methods of `S3Server` that do not depend on the kind of store."""

    port: int
    ca: Path | None = None
    """It is set if the server speaks HTTPS."""

    @property
    def endpoint(self) -> str:
        return f"{'https' if self.ca else 'http'}://127.0.0.1:{self.port}/{ACCOUNT}"

    @property
    def keyless_env(self) -> dict[str, str]:
        """It blanks any keys of the caller's own, and keeps the credential chain from asking for a host's identity."""
        blanked = ("CONNECTION_STRING", "KEY", "ACCOUNT_KEY", "ACCESS_KEY", "SAS_TOKEN")
        return {f"AZURE_STORAGE_{name}": "" for name in blanked} | {
            "AZURE_STORAGE_ACCOUNT": ACCOUNT,
            "AZURE_STORAGE_SERVICE_ENDPOINT": self.endpoint,
            "AZURE_TOKEN_CREDENTIALS": "AzureCliCredential",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    @property
    def env(self) -> dict[str, str]:
        text = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={self.endpoint};"
        return self.keyless_env | {"AZURE_STORAGE_CONNECTION_STRING": text}

    @cached_property
    def container(self) -> Any:
        keys = {"account_name": ACCOUNT, "account_key": ACCOUNT_KEY}
        session = Session()
        session.trust_env = False
        session.mount("http://", HTTPAdapter(pool_maxsize=64))
        options: dict[str, Any] = {
            "connection_verify": str(self.ca or "") or True,
            "connection_data_block_size": 1 << 20,
            "max_chunk_get_size": 8 << 20,
        }
        client = BlobServiceClient(self.endpoint, keys, session=session, retry_total=0, **options)
        return client.get_container_client(CONTAINER)

    def sas_token(self, seconds: float = 3600, permission: str = "racwdl") -> str:
        expiry = datetime.now(UTC) + timedelta(seconds=seconds)
        return generate_container_sas(ACCOUNT, CONTAINER, ACCOUNT_KEY, permission=permission, expiry=expiry)

    def place(self) -> str:
        return f"az://{CONTAINER}/{uuid.uuid4().hex[:8]}/place"

    def keys(self, location: str, *, uncommitted: bool = False) -> list[str]:
        blobs = self.container.list_blobs(_prefix(location), ["uncommittedblobs"] if uncommitted else None)
        return [blob.name.removeprefix(_prefix(location)) for blob in blobs]

    def uploads(self, location: str) -> list[str]:
        return sorted(set(self.keys(location, uncommitted=True)) - set(self.keys(location)))

    def blob(self, location: str, name: str) -> Any:
        return self.container.get_blob_client(_prefix(location) + name)

    def get(self, location: str, name: str) -> bytes:
        return bytes(self.blob(location, name).download_blob().readall())

    def put(self, location: str, name: str, content: bytes) -> None:
        self.blob(location, name).upload_blob(content, overwrite=True)

    def delete(self, location: str, name: str) -> None:
        self.blob(location, name).delete_blob()


def _prefix(location: str) -> str:
    return location.removeprefix(f"az://{CONTAINER}/") + "/"


@contextmanager
def azure_server(tls: Certificates | None = None) -> Iterator[AzureServer]:
    """With `tls`, it speaks only HTTPS, and takes a login's tokens too."""
    with reserve_port() as reservation, scratch_dir() as home, (home / "log").open("wb") as log:
        server = AzureServer(reservation.getsockname()[1], tls.ca if tls else None)
        options = (
            f"--blobHost 127.0.0.1 --blobPort {server.port} --disableTelemetry --skipApiVersionCheck --silent -l ."
        )
        command = ["setpriv", "--pdeathsig=KILL", *map(str, find_azurite() or []), *options.split()]
        if tls:
            command += ["--oauth", "basic", "--cert", str(tls.server_cert), "--key", str(tls.server_key)]
        env = {"PATH": "/usr/bin:/bin", "AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
        with subprocess.Popen(command, cwd=home, env=env, stdout=log, stderr=log) as process:

            def ready() -> bool:
                assert process.poll() is None, (home / "log").read_text()
                with suppress(AzureError):
                    server.container.create_container()
                    return True
                return False

            try:
                wait_until(ready, "Azurite to start", 120)
                yield server
            finally:
                process.kill()
