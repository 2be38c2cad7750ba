"""bbpipe needs no English of the server."""

import os
import signal
from contextlib import ExitStack

import pytest

from harness.command import Running, bbpipe, plain_run
from harness.relay import Relay, in_another_language
from harness.waiting import wait_until

BACKUPS = "SELECT phase FROM pg_stat_progress_basebackup"
STAND_IN = {"program": "bbpipe-basebackup", "check": False}
LOCAL, FETCH = ["--set=source.type=local"], ["--set=wal.method=fetch"]


@pytest.mark.slow
def test_refused_logins_get_their_hints_in_any_language(new_cluster, workdir):
    source = new_cluster(settings={"max_wal_senders": 1})
    source.sql("CREATE ROLE plain LOGIN; CREATE ROLE barred LOGIN; CREATE ROLE asked LOGIN REPLICATION PASSWORD 'p'")
    rules = ["replication barred 127.0.0.1/32 reject", "replication asked 127.0.0.1/32 md5", "all all all trust"]
    source.set_hba(*(f"host {rule}" for rule in rules), "host replication all all trust")
    cases = [
        ("user=barred", FETCH, "pg_hba.conf"),
        ("user=asked password=wrong", FETCH, "its password"),
        ("user=plain", FETCH, "ALTER ROLE"),
        ("user=nobody", FETCH, "check the names"),
        ("dbname=absent", LOCAL, "check the names"),
        ("", [], "two WAL senders"),
    ]
    with Relay(source.port, rewrite_message=in_another_language) as relay:
        for words, options, hint in cases:
            report = bbpipe(
                *plain_run(f"{relay.dsn} {words}", workdir / "copy", *options, "--json"), check=False
            ).report
            [error] = report["errors"]
            assert (hint in error["hint"], "SNGNY:  " in error["message"]) == (True, True), error
            assert "LOCATION" not in error["message"]
        options = ["-d", f"{relay.dsn} user=asked", "-D", workdir / "copy", "-cfast", "-Xf", "-N"]
        result = bbpipe(*options, input="p\n", **STAND_IN)
        assert (result.returncode, result.stderr) == (0, "Password: \n")


def test_only_passing_refusals_are_retried_in_any_language(new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE ROLE copier LOGIN REPLICATION")
    with ExitStack() as stack:
        relay = stack.enter_context(Relay(source.port, rewrite_message=in_another_language))
        options = ["--set=source.max_rate=1MB/s", "--set=source.retries=4", "--json"]
        running = stack.enter_context(Running("clone", f"{relay.dsn} user=copier", workdir / "copy", *options))
        wait_until(lambda: source.sql(BACKUPS), "the backup")
        # A smart shutdown refuses new sessions for as long as this one lasts.
        with source.connect() as last:
            last.execute("ALTER ROLE copier NOLOGIN")
            os.kill(source.pid, signal.SIGTERM)
            relay.cut()
            wait_until(lambda: "fuhggvat qbja" in running.stderr, "a refusal because of the shutdown")
        source.start()
        report = running.wait(20).report
    assert (report["attempts"] in (3, 4), "may log in" in report["errors"][0]["hint"]) == (True, True), report


def test_reason_for_the_end_of_an_idle_session_is_heard_in_any_language(pair, workdir):
    source, slow = pair[0], "--set=source.max_rate=1MB/s"
    with (
        Relay(source.port, rewrite_message=in_another_language) as relay,
        Running(*plain_run(relay.dsn, workdir / "copy", *LOCAL, slow)) as running,
    ):
        wait_until((workdir / "copy/base").exists, "the copy to begin")
        source.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots")
        result = running.wait()
    assert "error: the server ended the connection: SNGNY" in result.stderr
