"""A store that is out for a while is waited for, but not in silence, and not past a stop signal."""

import itertools
import json
import signal
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from harness.account import scratch_dir
from harness.cluster import Cluster
from harness.command import Running, bbpipe
from harness.s3 import SECRET_KEY
from harness.unreliable import unreliable
from harness.waiting import wait_until

RETRYING = "trying again for up to"
NO_TRIAL = "--set=s3.sign_parts=true"
"""Otherwise a fault that is meant for the parts would first meet the trial of the store's checksums."""
PROMPT_SECONDS = 25
"""Leaves room for a busy machine, and is still below the timeout of one request."""


@pytest.fixture(scope="module")
def source(postgres):
    """Small, and quick to drop a client that keeps it waiting."""
    with scratch_dir() as path, Cluster.create(postgres, path / "source") as cluster:
        cluster.sql("ALTER SYSTEM SET wal_sender_timeout = '5s'")
        cluster.sql("SELECT pg_reload_conf()")
        yield cluster


class Outage:
    """Begins at the first request with that text in it, and lasts for that long."""

    def __init__(self, trigger, faults, seconds=float("inf")):
        self._trigger, self._faults, self._seconds = trigger, itertools.cycle(faults), seconds
        self.began = threading.Event()
        self.began_at = None
        self.failed_requests = []

    def __call__(self, method, path):
        if self.began_at is None and self._trigger in f"{method} {path} ":
            self.began_at = time.monotonic()
            self.began.set()
        if self.began_at is None or self.age_seconds > self._seconds:
            return None
        self.failed_requests.append(f"{method} {path}")
        return next(self._faults)

    @property
    def age_seconds(self):
        return time.monotonic() - self.began_at


def retry_notices(result):
    events = map(json.loads, result.stderr.splitlines())
    return len([event for event in events if event["event"] == "notice" and RETRYING in event["message"]])


@pytest.mark.slow
def test_backup_outlasts_an_outage_that_is_longer_than_the_servers_timeouts(s3, source):
    place, outage = s3.place(), Outage("partNumber", ["502", "unavailable", "reset", "500", "503"], 6)
    with unreliable(s3, outage) as store:
        result = bbpipe("backup", source.dsn, place, "--set=source.timeout_seconds=5", "--progress=json", env=store.env)
    assert retry_notices(result) == 1
    assert max(Counter(outage.failed_requests).values()) < 10, "the pauses grow"
    assert (len(s3.keys(place)), s3.uploads(place)) == (3, [])

    outage = Outage("/base.tar", ["cut", "502", "reset"], 2)
    with unreliable(s3, outage) as store:
        result = bbpipe("verify", place, "--json", "--progress=json", env=store.env)
    assert retry_notices(result) == 1
    assert result.report["verified_files"] > 900


@pytest.mark.parametrize(
    ("command", "fault"), [(["list"], "502"), (["list"], "reset"), (["expire", "--keep=1"], "unavailable")]
)
@pytest.mark.sampled
def test_outage_at_the_first_request_is_ridden_out(command, fault, s3):
    with unreliable(s3, Outage("GET", [fault], 2)) as store:
        assert RETRYING in bbpipe(*command, s3.place(), env=store.env).stderr


@pytest.mark.slow
def test_refused_connections_are_retried_once_the_store_has_answered(s3):
    place, outage = s3.place(), Outage("inner", ["reset"])
    s3.put(place, "inner/file", b"x")
    with ExitStack() as first_relay:
        store = first_relay.enter_context(unreliable(s3, outage))
        with Running("list", place, env=store.env) as running:
            assert outage.began.wait(60)
            first_relay.close()
            time.sleep(6)  # A store that has never answered gets five seconds.
            with unreliable(s3, port=store.port):
                assert running.wait().returncode == 0, running.stderr


def test_wrong_endpoint_fails_quickly(s3):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        env = s3.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        result = bbpipe("list", s3.place(), env=env, check=False, timeout_seconds=PROMPT_SECONDS)
    assert (result.returncode, "s3.endpoint" in result.stderr, SECRET_KEY in result.stderr) == (1, True, False)


def test_clean_up_outlasts_an_outage(s3, source):
    place, outage = s3.place(), Outage("DELETE", ["unavailable", "reset"], 2)
    with unreliable(s3, lambda method, path: "403" if "partNumber" in path else outage(method, path)) as store:
        result = bbpipe("backup", source.dsn, place, NO_TRIAL, env=store.env, check=False)
    assert (result.returncode, "AccessDenied" in result.stderr, RETRYING in result.stderr) == (1, True, True)
    assert (s3.keys(place), s3.uploads(place)) == ([], [])


def test_clean_up_does_not_wait_again_when_the_time_is_used_up(s3, source):
    place, outage = s3.place(), Outage("partNumber", ["unavailable"])
    with unreliable(s3, outage) as store:
        result = bbpipe("backup", source.dsn, place, "--set=s3.retry_seconds=1", NO_TRIAL, env=store.env, check=False)
    assert (result.returncode, "s3.retry_seconds" in result.stderr) == (1, True)
    assert "clean-up is incomplete" in result.stderr
    assert len([request for request in outage.failed_requests if request.startswith("DELETE")]) == 1


@pytest.mark.parametrize("moment", ["upload", "commit", "clean-up"])
@pytest.mark.sampled
def test_signal_ends_a_backup_during_an_outage(moment, s3, source):
    place = s3.place()
    trigger = {"upload": "partNumber", "commit": "/backup_manifest ", "clean-up": "DELETE"}[moment]
    outage = Outage(trigger, ["stall" if moment == "upload" else "unavailable"])

    def choose(method, path):
        return outage(method, path) or ("403" if moment == "clean-up" and "partNumber" in path else None)

    with unreliable(s3, choose) as store, Running("backup", source.dsn, place, NO_TRIAL, env=store.env) as running:
        assert outage.began.wait(60)
        running.send_signal(signal.SIGTERM)
        result = running.wait(PROMPT_SECONDS)
    assert result.returncode == (128 + signal.SIGTERM if moment == "upload" else 1)
    assert f"bbpipe discard {place}" in result.stderr
    bbpipe("discard", place, env=s3.env)
    assert (s3.keys(place), s3.uploads(place)) == ([], [])


def test_ctrl_c_ends_a_listing_during_an_outage(s3):
    place = s3.place()
    for number in range(3):
        s3.put(place, f"inner{number}/file", b"x")
    with unreliable(s3, Outage("inner", ["502"])) as store, Running("list", place, env=store.env) as running:
        wait_until(lambda: RETRYING in running.stderr, "the notice")
        running.send_signal(signal.SIGINT)
        assert running.wait(PROMPT_SECONDS).returncode == 128 + signal.SIGINT


def test_requests_that_took_effect_before_their_answer_was_lost_are_right(s3, source):
    place, seen = s3.place(), set()

    def lose_first_answer(method, path):
        if method == "GET":
            return None
        if (method, path) not in seen:
            seen.add((method, path))
            return "lose answer"
        return "absent" if method == "DELETE" else None

    with unreliable(s3, lose_first_answer) as store:
        bbpipe("backup", source.dsn, place, env=store.env)
    assert (len(s3.keys(place)), s3.uploads(place)) == (3, [])
    assert bbpipe("verify", place, "--json", env=s3.env).report["verified_files"] > 900


def test_store_that_answers_404_to_deleting_what_is_absent_is_cleaned_up(s3, source):
    place, refused = s3.place(), []

    def choose(method, path):
        if method == "DELETE" and "uploadId" not in path and path.rpartition("/")[2] not in s3.keys(place):
            refused.append(path)
            return "absent"
        return "403" if "partNumber" in path else None

    with unreliable(s3, choose) as store:
        result = bbpipe("backup", source.dsn, place, env=store.env, check=False)
    assert (result.returncode, bool(refused), "clean-up" in result.stderr) == (1, True, False)
    assert (s3.keys(place), s3.uploads(place)) == ([], [])
