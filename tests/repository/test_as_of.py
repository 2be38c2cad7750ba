"""A versioned bucket is read as it was, whatever has been deleted or overwritten since."""

import random
import re
import time
from datetime import UTC, datetime

import pytest

from bbpipe.config import S3, Job, Source, Target
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece
from bbpipe.plan.stores import store_at
from bbpipe.repository.stores.base import AbsentError
from bbpipe.repository.stores.s3 import Prefix
from harness.archiving import archive_now, bbpipe_wal, pushing_to, recovered
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.unreliable import unreliable

LONG_AGO = "2020-01-01T00:00:00Z"


def present_moment():
    """The store counts in milliseconds, so no write shares one with this."""
    time.sleep(0.002)
    moment = datetime.now(UTC).isoformat()
    time.sleep(0.002)
    return moment


@pytest.fixture
def as_of(monkeypatch):
    def as_of(server, location, moment):
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        s3 = S3(endpoint=server.endpoint, as_of=moment)
        return store_at(location, Job(Source(type="backup"), Target(type="blackhole"), s3=s3))

    return as_of


def tree_of(store, path=""):
    tree = {path + name: store.get(name) for name in store.items()}
    for folder in store.folders():
        inner = tree_of(folder, f"{path}{folder.location.rpartition('/')[2]}/")
        assert inner, f"{folder.location} is listed, but was empty"
        tree |= inner
    return tree


@pytest.mark.slow
def test_locked_backups_come_back_after_all_is_deleted_or_overwritten(minio, new_cluster, postgres, workdir):
    client, bucket = minio.client, minio.versioned_bucket(locks=True)
    place = f"s3://{bucket}/db"
    source = new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS, start=False)
    source.start(environment=minio.env)
    bbpipe("backup", source.dsn, f"{place}/{{time}}", "--compress=lz4", env=minio.env)
    source.sql("CREATE TABLE late AS SELECT generate_series(1, 1000) AS n")
    archive_now(source)
    flag = f"--as-of={present_moment()}"
    source.sql("DELETE FROM late")
    archive_now(source)
    source.stop()
    keys = [each["Key"] for each in client.list_objects_v2(Bucket=bucket)["Contents"]]
    for number, key in enumerate(keys):
        if number % 3:
            client.put_object(Bucket=bucket, Key=key, Body=b"ransom")
        if number % 3 < 2:
            client.delete_object(Bucket=bucket, Key=key)
    client.put_object(Bucket=bucket, Key=re.sub(r"\w+/\w+$", "00000002.history/00000002.history", keys[-1]), Body=b"")

    reader = minio.env_for("as-of", place)
    assert bbpipe("list", place, flag, env=reader).stderr == ""
    bbpipe("verify", place, flag, env=reader)
    assert "expire" not in bbpipe("restore", place, workdir / "copy", "--no-archive", flag, env=reader).stderr
    with recovered(postgres, workdir / "copy", reader) as copy:
        assert copy.value("SELECT sum(n) FROM late") == 500500
    query = "--query=SELECT sum(n) = 500500 FROM late"
    bbpipe("drill", place, workdir / "scratch", "--bindir", postgres.bindir, query, flag, env=reader)

    bbpipe("copy", place, f"{place}-again", flag, env=minio.env)
    bbpipe("restore", f"{place}-again", workdir / "second", "--no-archive", env=minio.env)
    with recovered(postgres, workdir / "second", minio.env) as copy:
        assert copy.value("SELECT sum(n) FROM late") == 500500

    segment = next((workdir / "second/pg_wal").glob("0*"))
    for result in (
        bbpipe_wal("push", place, segment, f"--set=s3.{flag[2:].replace('-', '_', 1)}", env=minio.env),
        bbpipe("expire", place, "--keep=1", f"--set=s3.as_of={LONG_AGO}", env=minio.env, check=False),
    ):
        assert result.returncode == 2
        assert "cannot be changed" in result.stderr


@pytest.mark.parametrize("seed", range(2))
def test_each_moment_of_a_history_is_read_across_pages(seed, minio, as_of, monkeypatch):
    bucket, rng = minio.versioned_bucket(locks=False), random.Random(seed)
    tree, moments = {}, {LONG_AGO: {}}
    for step in range(40):
        name = rng.choice(["a", "a.1", "b c+", "d/a", "d/e/a", "f/a"])
        if rng.random() < 0.5:
            tree[name] = b"%d" % step
            minio.client.put_object(Bucket=bucket, Key=f"db/{name}", Body=tree[name])
        else:
            tree.pop(name, None)
            minio.client.delete_object(Bucket=bucket, Key=f"db/{name}")
        if step % 8 == 7:
            moments[present_moment()] = dict(tree)
    pages = Prefix._pages
    monkeypatch.setattr(Prefix, "_pages", lambda *given, **more: pages(*given, **more, MaxKeys=3))
    for moment, expected in moments.items():
        assert tree_of(as_of(minio, f"s3://{bucket}/db", moment)) == expected


def test_versions_of_one_second_keep_their_order(minio, as_of):
    client, bucket = minio.client, minio.versioned_bucket(locks=False)
    histories = {"gone": "1-", "back": "1-2", "twice": "12", "gone again": "1-2-"}
    for name, steps in histories.items():
        for step in steps:
            if step == "-":
                client.delete_object(Bucket=bucket, Key=f"db/{name}")
            else:
                client.put_object(Bucket=bucket, Key=f"db/{name}", Body=step.encode())
    moment = present_moment()

    def in_one_second(listing):
        def rounded(match):
            is_earlier = datetime.fromisoformat(match[0].decode()) < datetime.fromisoformat(moment)
            return LONG_AGO.encode() if is_earlier else match[0]

        return re.sub(rb"(?<=<LastModified>)[^<]*", rounded, listing)

    with unreliable(minio, edit_listing=in_one_second) as coarse:
        for _ in range(2):
            assert tree_of(as_of(coarse, f"s3://{bucket}/db", LONG_AGO)) == {"back": b"2", "twice": b"2"}
            for name in histories:
                client.put_object(Bucket=bucket, Key=f"db/{name}", Body=b"later")


def test_past_gives_ranges_and_takes_no_change(minio, as_of):
    client, bucket = minio.client, minio.versioned_bucket(locks=False)
    client.put_object(Bucket=bucket, Key="db/old", Body=b"0123456789")
    store = as_of(minio, f"s3://{bucket}/db", present_moment())
    for name in ("old", "new"):
        client.put_object(Bucket=bucket, Key=f"db/{name}", Body=b"x")
    assert store.read(Piece(b"old", 3, 4)) == b"3456"
    assert store.get("old", 2) == b"01"
    with pytest.raises(AbsentError):
        store.get("new")
    for change in (store.put, store.put_if_absent, lambda name, _: store.remove([name])):
        with pytest.raises(RunError, match="cannot be changed"):
            change("old", b"")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["list", "s3://backups/db", f"--as-of={LONG_AGO}"], "keeps no versions"),
        (["list", "s3://backups/db", "--as-of="], "is not a time"),
        (["list", "s3://backups/db", "--as-of=2999-01-01Z"], "still to come"),
        (["list", "az://backups/db", f"--as-of={LONG_AGO}"], "not in S3"),
        (["verify", "base.tar", f"--as-of={LONG_AGO}"], "S3"),
    ],
)
def test_what_has_no_past_is_refused(arguments, cause, minio, az, workdir):
    (workdir / "base.tar").touch()
    result = bbpipe(*arguments, env=minio.env | az.env, cwd=workdir, check=False)
    assert result.returncode == 2
    assert cause in result.stderr
