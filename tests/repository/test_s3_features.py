"""Storage classes, KMS, a private authority, a second account, and keys that end during a run."""

import json

import pytest

from bbpipe.config import S3, Job, Source, Target
from bbpipe.plan.stores import store_at
from harness.certificates import make_certificates
from harness.command import Running, bbpipe
from harness.images import MIB
from harness.relay import Relay
from harness.s3 import ACCESS_KEY, BUCKET, SECRET_KEY, minio_server
from harness.unreliable import unreliable
from harness.waiting import wait_until

NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


def test_storage_class_is_set_and_one_that_cannot_be_read_is_refused(minio, primary):
    def back_up(place, name):
        return bbpipe(
            "backup", primary.dsn, place, "--compress=lz4", f"--set=s3.storage_class={name}", env=minio.env, check=False
        )

    place = minio.place()
    for name, code, cause in (("DEEP_ARCHIVE", 2, "GLACIER_IR"), ("NO_SUCH", 1, "one that this store has")):
        result = back_up(place, name)
        assert (result.returncode, cause in result.stderr, minio.keys(place)) == (code, True, []), result.stderr
    assert back_up(place, "reduced_redundancy").returncode == 0
    listed = minio.client.list_objects_v2(Bucket=BUCKET, Prefix=place.removeprefix(f"s3://{BUCKET}/"))["Contents"]
    assert [each["StorageClass"] for each in listed] == ["REDUCED_REDUNDANCY"] * 3


def test_kms_key_alone_asks_for_encryption_with_it(minio, monkeypatch):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    place = minio.place()
    store_at(
        place, Job(Source(type="backup"), Target(type="blackhole"), s3=S3(endpoint=minio.endpoint, kms_key="throwaway"))
    ).put("a", b"b")
    head = minio.client.head_object(Bucket=BUCKET, Key=f"{place.removeprefix(f's3://{BUCKET}/')}/a")
    assert head["SSEKMSKeyId"].endswith(":throwaway")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["s3://backups/db1", "--set=s3.kms_key=key", "--set=s3.encryption=AES256"], "leave out one of the two"),
        (["s3://backups--usw2-az1--x-s3/db1"], "use a general purpose bucket"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(arguments, cause, minio):
    requests = []
    with unreliable(minio, lambda *request: requests.append(request)) as store:
        result = bbpipe("list", *arguments, env=store.env, check=False)
    assert result.returncode == 2
    assert cause in result.stderr
    assert not requests


@pytest.mark.slow
def test_copy_to_another_account_behind_a_private_authority(s3, primary, workdir):
    certificates, place = make_certificates(workdir / "tls"), s3.place()
    bbpipe("backup", primary.dsn, f"{place}/1", "--compress=lz4", env=s3.env)
    with minio_server(certificates) as other:
        other.client.create_bucket(Bucket="offsite")
        keys = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\nregion = us-east-1"
        (workdir / "config").write_text(f"[profile far]\nendpoint_url = {other.endpoint}\n{keys}\n")
        env, profile = s3.env | {"AWS_CONFIG_FILE": workdir / "config"}, "--set=s3.profiles.offsite=far"
        for option, code, cause in (("s3.retry_seconds=0", 1, "set s3.ca_file"), ("s3.ca_file=/etc/passwd", 2, "PEM")):
            result = bbpipe("list", "s3://offsite/db", profile, f"--set={option}", env=env, check=False)
            assert (result.returncode, cause in result.stderr) == (code, True), result.stderr
        trust = f"--set=s3.ca_file={certificates.ca}"
        bbpipe("copy", place, "s3://offsite/db", profile, trust, env=env)
        bbpipe("verify", "s3://offsite/db", profile, trust, env=env)
        copied = [each["Key"] for each in other.client.list_objects_v2(Bucket="offsite")["Contents"]]
        assert [key.split("/")[1] for key in copied] == ["1", "1", "1", "bbpipe-place.json"]


@pytest.mark.parametrize("provider", ["file", "process"])
@pytest.mark.sampled
def test_keys_that_expire_during_a_run_are_renewed(provider, minio, primary, workdir):
    def issue():
        keys = minio.temporary_keys()
        fields = {"aws_access_key_id": "AccessKeyId", "aws_secret_access_key": "SecretAccessKey"}
        lines = [f"{name} = {keys[field]}" for name, field in {**fields, "aws_session_token": "SessionToken"}.items()]
        if provider == "process":
            (workdir / "keys.json").write_text(json.dumps({"Version": 1, **keys}, default=str))
            lines = [f"credential_process = cat {workdir}/keys.json"]
        (workdir / "credentials").write_text("\n".join(["[default]", *lines]))
        return keys["AccessKeyId"]

    place, old, expired = minio.place(), issue(), set()
    with (
        unreliable(minio, expired_keys=expired) as store,
        Relay(primary.port, only="BASE_BACKUP", stall_after_bytes=30 * MIB) as relay,
        Running(
            "backup",
            relay.dsn,
            place,
            env=store.env | NO_KEYS | {"AWS_SHARED_CREDENTIALS_FILE": workdir / "credentials"},
        ) as running,
    ):
        wait_until(lambda: minio.uploads(place) or running.process.poll(), "an upload")
        # Keys that are being replaced may be read when only a part of them is written.
        (workdir / "keys.json").write_text('{"Version": 1, "Acc')
        expired.add(old)
        relay.resume()
        wait_until(lambda: "trying again" in running.stderr or running.process.poll(), "the keys to be refused")
        assert ("ExpiredToken" if provider == "file" else "no JSON object") in running.stderr
        issue()
        assert running.wait().returncode == 0, running.stderr
    bbpipe("verify", place, env=minio.env)
