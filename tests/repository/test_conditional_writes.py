"""A store that ignores or lacks conditional writes is found out once, and takes WAL only if that is accepted."""

import json
from contextlib import contextmanager

import pytest

from bbpipe.config import S3, Job, Source, Target
from bbpipe.pipeline.errors import RunError
from bbpipe.plan.compression import archive_method
from bbpipe.plan.intake import archive_to_write
from bbpipe.plan.stores import store_at
from bbpipe.repository.conditional_writes import ConditionalWrites
from bbpipe.repository.encryption.keyring import NO_KEYS
from bbpipe.repository.marker import read_marker
from bbpipe.repository.wal.intake import OtherWalError, add_small_file
from harness.archiving import bbpipe_wal, service, switch_wal
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.unreliable import unreliable

CODE = "no-conditional-writes"


@pytest.fixture
def place_at(monkeypatch):
    @contextmanager
    def place_at(server, location, *choose, **how):
        with unreliable(server, *choose, **how) as relay:
            for name, value in relay.env.items():
                monkeypatch.setenv(name, value)
            job = Job(Source(type="backup"), Target(type="blackhole"), s3=S3(endpoint=relay.endpoint))
            yield store_at(location, job)

    return place_at


def test_each_way_of_archiving_is_refused_until_it_is_accepted(minio, new_cluster, workdir):
    source, place = new_cluster(initdb_args=SMALL_SEGMENTS, settings={"wal_keep_size": "64MB"}), minio.place()
    segment = source.datadir / "pg_wal" / switch_wal(source)
    (config := workdir / "job.toml").write_text(f'[source]\naccept = ["{CODE}"]\n')
    with unreliable(minio, conditions="ignored") as store:
        assert bbpipe_wal("push", workdir / "first", segment).returncode == 0
        for result in (
            bbpipe_wal("push", place, segment, env=store.env),
            bbpipe("archive", source.dsn, place, "--slot=archive", env=store.env, check=False),
            bbpipe("copy", workdir / "first", place, env=store.env, check=False),
        ):
            assert result.returncode == 1
            assert f"--accept {CODE}" in result.stderr
        assert minio.keys(place) == ["bbpipe-place.json"]
        assert not source.sql("SELECT FROM pg_replication_slots")

        for option in (f"--accept={CODE}", f"--config={config}"):
            segment = source.datadir / "pg_wal" / switch_wal(source)
            assert bbpipe_wal("push", place, segment, option, env=store.env).returncode == 0
            assert any(key.endswith(segment.name) for key in minio.keys(place))
        bbpipe("copy", workdir / "first", f"{place}2", f"--accept={CODE}", env=store.env)
        with service(source.dsn, place, f"--accept={CODE}", env=store.env) as running:
            assert "streaming into" in running.stderr


@pytest.mark.parametrize("conditions", ["ignored", "lacking"])
def test_accepted_store_has_no_other_content_overwritten(conditions, minio, place_at):
    with place_at(minio, minio.place(), conditions=conditions) as place:
        with pytest.raises(RunError, match="conditional writes"):
            ConditionalWrites(place, []).check(read_marker(place))
        assert read_marker(place).conditional_writes is False
        archive, method = archive_to_write(place, 1, NO_KEYS, [CODE]), archive_method("zstd:1")
        history = b"1\t0/3000000\tfirst\n"
        add_small_file(archive, method, "00000002.history", history)
        with pytest.raises(OtherWalError):
            add_small_file(archive, method, "00000002.history", b"1\t0/4000000\tsecond\n")
        assert b"".join(archive.content("00000002.history")) == history


def test_earlier_marker_gains_the_result_and_the_trial_is_not_made_again(minio, place_at):
    location, methods = minio.place(), []
    minio.put(location, "bbpipe-place.json", json.dumps({"version": 1, "id": "earlier"}).encode())
    with place_at(minio, location, lambda method, path: methods.append(method)) as place:
        assert ConditionalWrites(place, []).check(read_marker(place))
        assert "DELETE" not in methods
        assert read_marker(place).id == "earlier"
        methods.clear()
        later, marker = ConditionalWrites(place, []), read_marker(place)
        assert later.check(marker) and later.check(marker)
        assert methods == ["GET"]


@pytest.mark.parametrize("fault", ["501", "403", "409", "lose answer", "200 page"])
def test_passing_error_does_not_condemn_a_good_store(fault, minio, place_at):
    location, faults = minio.place(), [fault]
    minio.put(location, "bbpipe-place.json", b'{"version": 1}')
    with place_at(minio, location, lambda method, _: faults.pop() if method == "PUT" and faults else None) as place:
        ConditionalWrites(place, []).check(read_marker(place))
        assert not faults
        assert ConditionalWrites(place, []).check(read_marker(place))
