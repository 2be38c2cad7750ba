"""Object Lock on MinIO, where each job has keys that allow just what its documented policy does."""

import pytest

from bbpipe.config import Job, Source, Target
from bbpipe.plan.stores import store_at
from harness.account import make_server_dir
from harness.archiving import archive_now, await_flush, pushing_to, recovered, service
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe

TO_SEE_LOCKS = ("s3:GetObjectRetention", "s3:GetObjectLegalHold")


def keys_in(minio, bucket):
    return [each["Key"] for each in minio.client.list_objects_v2(Bucket=bucket).get("Contents", [])]


def assert_unhindered(text):
    assert "AccessDenied" not in text, text


@pytest.mark.slow
@pytest.mark.needs("bwrap")
def test_each_job_runs_with_its_policy_and_what_is_locked_stays(minio, new_cluster, postgres, workdir):
    client, bucket = minio.client, minio.versioned_bucket(locks=True)
    place, third = f"s3://{bucket}/db", f"s3://{bucket}/third"

    def run(job, *arguments):
        result = bbpipe(*arguments, env=minio.env_for(job, place))
        assert_unhindered(result.stderr)
        return result

    def expire():
        report = run("expire", "expire", place, "--keep=1", "--json").report
        return report["removed"], report["wal"][0]["removed_segments"]

    def assert_blind_keys_fail(lacking):
        result = bbpipe("expire", place, "--keep=1", env=minio.env_for("expire", place, without=lacking), check=False)
        assert result.returncode == 1
        assert "allow s3:GetObjectRetention and s3:GetObjectLegalHold" in result.stderr

    source = new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS, start=False)
    source.start(environment=minio.env_for("archive", place))
    for _ in range(2):
        archive_now(source)
        archive_now(source)
        run("backup", "backup", source.dsn, f"{place}/{{time}}", "--compress=lz4")
    with service(source.dsn, place, env=minio.env_for("archive", place)) as running:
        for name in ("late", "later"):
            source.sql(f"CREATE TABLE {name} AS SELECT generate_series(1, 100) AS n")
            await_flush(source)
        assert_unhindered(running.stderr)
    archive_now(source)
    source.stop()
    assert_unhindered(source.log())

    before = keys_in(minio, bucket)
    assert_blind_keys_fail(TO_SEE_LOCKS)
    assert expire() == ([], 0)
    assert keys_in(minio, bucket) == before

    for key in before:
        client.put_object_retention(Bucket=bucket, Key=key, Retention={}, BypassGovernanceRetention=True)
    manifest = next(key for key in before if key.endswith("/backup_manifest"))
    segment = next(key for key in before if "/bbpipe-wal/" in key)
    for key in (manifest, segment):
        client.put_object_legal_hold(Bucket=bucket, Key=key, LegalHold={"Status": "ON"})
    assert_blind_keys_fail(["s3:GetObjectLegalHold"])
    expire()
    assert manifest in keys_in(minio, bucket)
    client.put_object_legal_hold(Bucket=bucket, Key=manifest, LegalHold={"Status": "OFF"})
    removed, segments = expire()
    assert removed == [f"s3://{bucket}/{manifest.rpartition('/')[0]}"]
    assert segments > 0
    assert segment in keys_in(minio, bucket)

    for command in ("status", "verify"):
        run("read", command, place)
    run("read", "drill", place, make_server_dir(workdir / "scratch"), "--bindir", postgres.bindir)
    run("read", "copy", place, workdir / "second")
    assert_unhindered(bbpipe("copy", workdir / "second", third, env=minio.env_for("backup", third)).stderr)
    run("read", "restore", place, workdir / "copy", "--no-archive")
    with recovered(postgres, workdir / "copy", minio.env_for("read", place)) as copy:
        assert copy.value("SELECT count(*) FROM later") == 100
        assert_unhindered(copy.log())


@pytest.mark.parametrize("bucket_kind", ["plain", "versioned"])
def test_keys_need_not_see_locks_where_there_can_be_none(bucket_kind, minio, use_store_env):
    place = minio.place() if bucket_kind == "plain" else f"s3://{minio.versioned_bucket(locks=False)}/db"
    also = "" if bucket_kind == "plain" else "s3:GetBucketObjectLockConfiguration"
    bucket, _, prefix = place.removeprefix("s3://").partition("/")
    minio.client.put_object(Bucket=bucket, Key=f"{prefix}/base.tar", Body=b"archive")
    use_store_env(minio.env_for("expire", place, without=TO_SEE_LOCKS, also=also))
    assert store_at(place, Job(Source(type="backup"), Target(type="blackhole"))).lock_on("base.tar") is None
