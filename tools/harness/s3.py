"""Real S3 servers on loopback, SeaweedFS and MinIO."""

import json
import os
import shutil
import subprocess
import uuid
from base64 import b64encode
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from harness.account import scratch_dir
from harness.certificates import Certificates
from harness.checkout import CHECKOUT
from harness.ports import reserve_port
from harness.postgres import tools_dir
from harness.waiting import wait_until

BUCKET, ACCESS_KEY, SECRET_KEY = "backups", "throwaway", "throwaway-secret"


def find_weed() -> Path | None:
    path = tools_dir() / "seaweedfs/bin/weed"
    return path if path.exists() else None


def find_minio() -> Path | None:
    path = tools_dir() / "minio-server/bin/minio"
    return path if path.exists() else None


@dataclass(frozen=True)
class S3Server:
    port: int
    ca: Path | None = None
    """It is set if the server speaks HTTPS."""

    @property
    def endpoint(self) -> str:
        return f"{'https' if self.ca else 'http'}://127.0.0.1:{self.port}"

    @property
    def env(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    @cached_property
    def client(self) -> Any:
        return self._client_for("s3")

    def temporary_keys(self, **request: str) -> dict[str, Any]:
        """Only MinIO gives them."""
        role = {"RoleArn": "arn:minio:iam:::role/any", "RoleSessionName": "tests"}
        return dict(self._client_for("sts").assume_role(**role, **request)["Credentials"])

    def env_for(self, job: str, place: str, *, without: Collection[str] = (), also: str = "") -> dict[str, str]:
        """The way in, with keys of MinIO's that allow just what the documented policy for that job does.

        The actions in `without` are taken from the policy, and the action `also` is allowed on the bucket.
        """
        path = place.removeprefix("s3://")
        text = (CHECKOUT / f"configs/s3-policy-{job}.json").read_text()
        policy = json.loads(
            text.replace(":backups", f":{path.partition('/')[0]}").replace("/db1", path[path.index("/") :])
        )
        if also:
            policy["Statement"][0]["Action"].append(also)
        for statement in policy["Statement"]:
            statement["Action"] = [each for each in statement["Action"] if each not in without]
        keys = self.temporary_keys(Policy=json.dumps(policy))
        return self.env | {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    def versioned_bucket(self, *, locks: bool) -> str:
        """Make a bucket, and give its name. With `locks`, each new object is locked for a day."""
        bucket = f"versioned-{uuid.uuid4().hex[:8]}"
        self.client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=locks)
        if locks:
            rule = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
            self.client.put_object_lock_configuration(Bucket=bucket, ObjectLockConfiguration=rule)
        else:
            self.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
        return bucket

    def _client_for(self, service: str) -> Any:
        config = Config(retries={"total_max_attempts": 1}, proxies={}, request_checksum_calculation="when_required")
        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        return botocore.session.get_session().create_client(
            service, "us-east-1", endpoint_url=self.endpoint, verify=self.ca and str(self.ca), config=config, **keys
        )

    def place(self) -> str:
        """A new prefix with no neighbours, since a backup looks at those that lie beside it."""
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}/place"

    def keys(self, location: str) -> list[str]:
        found = self.client.list_objects_v2(Bucket=BUCKET, Prefix=_prefix(location))
        return [each["Key"].removeprefix(_prefix(location)) for each in found.get("Contents", [])]

    def uploads(self, location: str) -> list[str]:
        found = self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        return [each["Key"] for each in found if each["Key"].startswith(_prefix(location))]

    def get(self, location: str, name: str) -> bytes:
        return bytes(self.client.get_object(Bucket=BUCKET, Key=_prefix(location) + name)["Body"].read())

    def put(self, location: str, name: str, content: bytes) -> None:
        self.client.put_object(Bucket=BUCKET, Key=_prefix(location) + name, Body=content)

    def delete(self, location: str, name: str) -> None:
        self.client.delete_object(Bucket=BUCKET, Key=_prefix(location) + name)


def _prefix(location: str) -> str:
    return location.removeprefix(f"s3://{BUCKET}/") + "/"


@contextmanager
def s3_server(tls: tuple[int, Certificates] | None = None) -> Iterator[S3Server]:
    """SeaweedFS. With `tls`, it also serves HTTPS on that port."""
    parts = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with ExitStack() as reservations, scratch_dir() as home:
        ports = [reservations.enter_context(reserve_port()).getsockname()[1] for _ in parts]
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = "-s3 -s3.config=s3.json -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.port.iceberg=0"
        options += " -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=64"
        command = ["setpriv", "--pdeathsig=KILL", str(find_weed()), "server", *options.split()]
        command += [f"{part}={port}" for part, port in zip(parts, ports, strict=True)]
        if tls:
            port, certificates = tls
            command += [f"-s3.port.https={port}", f"-s3.cert.file={certificates.server_cert}"]
            command.append(f"-s3.key.file={certificates.server_key}")
        yield from _serve(command, home, S3Server(ports[0]))


@contextmanager
def minio_server(tls: Certificates | None = None) -> Iterator[S3Server]:
    """It has storage classes, Object Lock and temporary keys. With `tls`, it speaks only HTTPS."""
    with reserve_port() as reservation, scratch_dir() as home:
        port = reservation.getsockname()[1]
        settings = [f"MINIO_ROOT_USER={ACCESS_KEY}", f"MINIO_ROOT_PASSWORD={SECRET_KEY}", "MINIO_REGION=us-east-1"]
        settings += ["MINIO_UPDATE=off", "MINIO_CALLHOME_ENABLE=off", "MINIO_BROWSER=off", f"HOME={home}"]
        settings.append(f"MINIO_KMS_SECRET_KEY=throwaway:{b64encode(os.urandom(32)).decode()}")
        command = ["env", *settings, "setpriv", "--pdeathsig=KILL", str(find_minio()), "server", "--quiet"]
        command += [f"--address=127.0.0.1:{port}", "--certs-dir=.", "data"]
        if tls:
            shutil.copy(tls.server_cert, home / "public.crt")
            shutil.copy(tls.server_key, home / "private.key")
        yield from _serve(command, home, S3Server(port, tls.ca if tls else None))


def _serve(command: list[str], home: Path, server: S3Server) -> Iterator[S3Server]:
    with (home / "log").open("wb") as log, subprocess.Popen(command, cwd=home, stdout=log, stderr=log) as process:

        def ready() -> bool:
            assert process.poll() is None, (home / "log").read_text()
            with suppress(BotoCoreError, ClientError):
                server.client.create_bucket(Bucket=BUCKET)
            with suppress(BotoCoreError, ClientError):
                server.put(f"s3://{BUCKET}/ready", "yes", bytes(1 << 16))
                # SeaweedFS may take 20 s over its second write, which no test with a short timeout should meet.
                server.put(f"s3://{BUCKET}/ready/again", "yes", b"x")
                return True
            return False

        try:
            wait_until(ready, "the S3 server to start", 120)
            yield server
        finally:
            process.kill()
