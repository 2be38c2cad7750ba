"""`bbpipe status` asks the server, and sees a failing or stuck archiver soon, with no false alarm."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time

import pytest

from bbpipe.config.job import Monitoring
from harness.archiving import archive_now, await_flush, pushing_to, service, stored_path, switch_wal
from harness.checkout import CHECKOUT
from harness.cluster import SMALL_SEGMENTS
from harness.command import Running, bbpipe
from harness.lives import forget_wal, pass_segments, snapshot
from harness.marks import mark
from harness.waiting import wait_until
from histories.clock import clock_environment

SOON = "--max-wait=0.3s"
ROLES = ("postgres", "plain", "streamer")


def ask(place, server, *options, role="postgres", **how):
    dsn = server if isinstance(server, str) else server.dsn.replace("user=postgres", f"user={role}")
    if SOON in options:
        # An archiver that has stored something within the limit is not yet stuck, whatever it does now.
        time.sleep(0.3)
    result = bbpipe("status", place, "--json", "--dsn", dsn, *options, check=False, **how)
    assert result.returncode == (0 if result.report["ok"] else 1)
    return result.report


def alarms(report):
    problems = [each for part in (report, *report["clusters"]) for each in part["problems"]]
    return " ".join(f"[{each['code']}] {each['message']}" for each in problems)


def archiver(report):
    return report["clusters"][0]["archiver"]


def prepare(server, place):
    """Takes a backup. `plain` has no rights, and `streamer` may make only replication connections."""
    server.sql("CREATE ROLE plain LOGIN; CREATE ROLE streamer LOGIN REPLICATION")
    server.sql("REVOKE CONNECT ON DATABASE postgres FROM public; GRANT CONNECT ON DATABASE postgres TO plain")
    bbpipe("backup", server.dsn, place / "first", "--compress=lz4")


def set_command(server, command):
    quoted = command.replace("'", "''")
    server.sql(f"ALTER SYSTEM SET archive_command = '{quoted}'")
    server.sql("SELECT pg_reload_conf()")
    wait_until(lambda: server.value("SHOW archive_command") == command, "the reload")


@pytest.mark.slow
def test_each_role_sees_a_command_that_fails_hangs_or_stores_nothing(server, place, workdir):
    prepare(server, place)
    sound = pushing_to(place)["archive_command"]
    archive_now(server)

    set_command(server, "false")
    name = switch_wal(server)
    wait_until(lambda: server.value("SELECT failed_count FROM pg_stat_archiver"), "a failure")
    short_outage = ask(place, server, "--max-wait=1h")
    assert (short_outage["ok"], archiver(short_outage)["waiting_segments"]) == (True, 1)
    for role in ("streamer", "plain", "postgres"):
        report = ask(place, server, SOON, role=role)
        cause = f"lacks {name}" if role == "streamer" else f"fails for {name}"
        assert re.match(rf"\[archiver-stuck\] .*{cause}", alarms(report))
        assert len(archiver(report)["unseen"]) == ROLES.index(role)

    gate = workdir / "gate"
    set_command(server, f"until test -e {gate}; do sleep 0.05; done; {sound}")
    switch_wal(server)
    server.sql("SELECT pg_stat_reset_shared('archiver')")
    for role in ("streamer", "plain", "postgres"):
        assert re.search(rf"{name}.*2 segments are waiting", alarms(ask(place, server, SOON, role=role)))
    # A role that cannot see how long WAL has waited watches it, until it arrives.
    with Running("status", place, "--dsn", server.dsn.replace("=postgres", "=plain"), "--max-wait=1h") as watching:
        time.sleep(1)
        assert watching.process.poll() is None
        gate.touch()
        assert watching.wait().returncode == 0

    archive_now(server)
    set_command(server, "true")
    lost = archive_now(server)
    for role in ("streamer", "plain", "postgres"):
        cause = f"lacks {lost}" if role == "streamer" else f"has taken {lost}, but {place} does not have it"
        assert cause in alarms(ask(place, server, SOON, role=role))
    assert ask(place, server, SOON, "--accept=archiver-stuck")["ok"]


def test_backlog_shows_though_wal_keeps_arriving(server, place):
    prepare(server, place)
    set_command(server, f"sleep 1; {pushing_to(place)['archive_command']}")
    # bbpipe-wal stores the whole backlog ahead of the server's calls, and so only the server can show it.
    backlog = [switch_wal(server) for _ in range(60)]
    wait_until(lambda: "[archiver-stuck]" in alarms(ask(place, server, "--max-wait=2s")), "the alarm")
    # A role without rights goes by the last segment that was taken, which must not be the backup's history file.
    wait_until(lambda: server.value("SELECT last_archived_wal FROM pg_stat_archiver") in backlog, "a segment")
    assert "[archiver-stuck]" in alarms(ask(place, server, "--max-wait=2s", role="plain"))
    set_command(server, pushing_to(place)["archive_command"])
    archive_now(server)
    assert alarms(ask(place, server, SOON, role="plain")) == ""


@pytest.mark.slow
def test_archiving_that_is_turned_off_shows_on_an_idle_server(server, place):
    prepare(server, place)
    standby = server.make_standby()
    archive_now(server)
    set_command(server, "")
    for role in ("streamer", "plain", "postgres"):
        assert "[archiver-down] archive_command is empty" in alarms(ask(place, server, SOON, role=role))
    server.sql("ALTER SYSTEM SET archive_mode = off")
    server.start()
    standby.wait_for_catchup(server)
    assert "no archive service has stored" in alarms(ask(place, server, SOON, role="streamer"))
    assert "[archiver-down] archive_mode is off" in alarms(ask(place, server, SOON))


@pytest.mark.slow
def test_healthy_server_gives_no_alarm(server, new_cluster, place, workdir):
    prepare(server, place)
    server.sql("SELECT pg_create_physical_replication_slot('dead_replica', true)")
    set_command(server, "false")
    switch_wal(server)
    wait_until(lambda: server.value("SELECT failed_count FROM pg_stat_archiver"), "a failure")
    set_command(server, pushing_to(place)["archive_command"])
    mark(server, 1)
    os.utime(stored_path(place, archive_now(server)), (0, time.time() - 7200))
    server.sql("CHECKPOINT")

    idle = (SOON, "--max-lag=1h")
    assert "no WAL has been archived for 2 h" in alarms(ask(place, server, *idle, "--no-server"))
    unasked = bbpipe("status", place, env={"PYTHONPROFILEIMPORTTIME": 1})
    assert "no server was asked" in unasked.stdout
    assert "psycopg" not in unasked.stderr
    for role in ("postgres", "plain"):
        assert alarms(ask(place, server, *idle, role=role)) == ""
    ahead = clock_environment(1) | {"FAKETIME": "+3600"}
    assert alarms(ask(place, server, *idle, env=ahead)) == ""
    server.sql("SELECT pg_stat_reset_shared('archiver')")
    xid = server.value("SELECT txid_current_snapshot()::text")
    assert alarms(ask(place, server, *idle, role="plain")) == ""
    assert server.value("SELECT txid_current_snapshot()::text") == xid

    # Without archive_timeout, nothing will ever archive this commit.
    mark(server, 2)
    assert "set archive_timeout" in str(ask(place, server, *idle)["clusters"][0]["problems"])
    server.sql("ALTER SYSTEM SET archive_timeout = '1h'")
    server.sql("SELECT pg_reload_conf()")
    assert alarms(ask(place, server, *idle, role="streamer")) == ""

    other = ask(place, new_cluster(fresh=True), SOON)
    assert (other["ok"], other["server_seen"]) == (True, False)
    assert "no archiver was checked" in other["warnings"][0]["message"]


@pytest.mark.slow
def test_standby_and_its_promotion_give_no_alarm(server, place):
    prepare(server, place)
    standby = server.make_standby()
    archive_now(server)
    standby.wait_for_catchup(server)
    for role in ROLES:
        report = ask(place, standby, SOON, role=role)
        assert (alarms(report), archiver(report)["is_standby"]) == ("", True)

    set_command(server, "false")
    switch_wal(server)
    standby.wait_for_catchup(server)
    assert "[archiver-stuck]" in alarms(ask(place, standby, SOON, role="plain"))
    set_command(server, pushing_to(place)["archive_command"])
    archive_now(server)
    standby.wait_for_catchup(server)
    server.stop("immediate")
    for each in (standby.datadir / "pg_wal").iterdir():
        os.utime(each, (0, time.time() - 3600))
    standby.promote()
    for role in ROLES:
        assert alarms(ask(place, standby, role=role)) == ""
    archive_now(standby)
    assert alarms(ask(place, standby, SOON)) == ""


@pytest.mark.slow
def test_service_that_is_stuck_down_or_has_lost_its_slot(postgres, new_cluster, place):
    server = new_cluster(settings={"autovacuum": "off", "max_slot_wal_keep_size": "2MB"}, initdb_args=SMALL_SEGMENTS)
    prepare(server, place)
    assert alarms(ask(place, server, SOON)) == ""
    with service(server.dsn, place) as running:
        await_flush(server)
        for role in ROLES:
            assert alarms(ask(place, server, role=role)) == ""
        assert archiver(ask(place, server, "--slot=archive"))["slot_active"]
        assert 'no replication slot "typo"' in alarms(ask(place, server, SOON, "--slot=typo"))

        running.send_signal(signal.SIGSTOP)
        server.sql("CREATE TABLE unsaved ()")
        for role in ROLES:
            assert "[archiver-stuck] no archive service has stored" in alarms(ask(place, server, SOON, role=role))
        running.send_signal(signal.SIGCONT)
        await_flush(server)
    assert ask(place, server, "--max-wait=1h")["ok"]
    wait_until(lambda: "[archiver-down]" in alarms(ask(place, server, SOON)), "the outage to have lasted too long")
    assert "is not connected" in alarms(ask(place, server, SOON, "--slot=archive", role="plain"))

    pass_segments(server, 5)
    forget_wal(server)
    for role in ROLES if postgres.major >= 15 else ROLES[:2]:
        assert "has lost its WAL" in alarms(ask(place, server, "--max-wait=1h", "--slot=archive", role=role))


@pytest.mark.slow
def test_service_beside_a_working_command_is_judged_by_its_slot(server, place):
    prepare(server, place)
    with service(server.dsn, place, "--slot=bbpipe_archive") as running:
        await_flush(server)
        assert archiver(ask(place, server))["ways"] == ["archive_command", "service"]
        running.send_signal(signal.SIGSTOP)
        archive_now(server)
        assert "[archiver-stuck] no archive service has stored" in alarms(ask(place, server, SOON))
    wait_until(lambda: not server.sql("TABLE pg_stat_replication"), "the service to be gone")
    assert "[archiver-down]" in alarms(ask(place, server, SOON))
    server.sql("SELECT pg_drop_replication_slot('bbpipe_archive')")
    assert alarms(ask(place, server, SOON)) == ""


@pytest.mark.slow
def test_server_that_cannot_be_asked_shows_beside_the_rest(server, place, workdir):
    prepare(server, place)
    archive_now(server)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        report = ask(place, f"host=127.0.0.1 port={silent.getsockname()[1]} connect_timeout=0")
    assert re.match(r"\[server-unseen\] .* timeout expired", alarms(report))
    assert (report["server_seen"], report["clusters"][0]["ok"]) == (False, True)
    assert 'role "nobody" does not exist' in alarms(ask(place, server, role="nobody"))
    assert ask(place, server, "--accept=server-unseen", role="nobody")["ok"]
    assert bbpipe("status", place, "--dsn", server.dsn, '--slot=a"b', check=False).returncode == 2

    config = workdir / "nightly.toml"
    source = f'[source]\ntype = "local"\ndsn = "{server.dsn}"\n'
    config.write_text(f'{source}[target]\ntype = "tar"\npath = "{place}/{{time}}"\n')
    shutil.copytree(place, workdir / "offsite")
    for operands, is_seen in (([], True), ([place], True), ([workdir / "offsite"], None)):
        assert bbpipe("status", *operands, "--config", config, "--json").report["server_seen"] is is_seen


@pytest.mark.needs("promtool")
def test_defaults_alert_within_five_minutes(new_cluster, place, workdir):
    server = new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS)
    prepare(server, place)
    archive_now(server)
    set_command(server, "false")
    switch_wal(server)
    assert ask(place, server)["ok"]

    # The server's clock is what counts. Here it runs so fast that the default's two minutes soon pass.
    fast = clock_environment(1) | {"FAKETIME": "+0 x60"}
    # A pace counts from the start time that libfaketime shares, so this server needs its own.
    del fast["FAKETIME_SHARED"]
    server.start(environment=fast)
    started = "SELECT now() - pg_postmaster_start_time() > '121 s'"
    wait_until(lambda: server.value(started), "two minutes to pass on the server")
    metrics = workdir / "bbpipe.prom"
    assert "[archiver-stuck]" in alarms(ask(place, server, "--prometheus", metrics))
    subprocess.run(["promtool", "check", "metrics"], input=metrics.read_bytes(), check=True)
    samples = dict(line.rsplit(" ", 1) for line in metrics.read_text().splitlines() if not line.startswith("#"))
    values = {name.partition("{")[0]: float(value) for name, value in samples.items()}
    assert values["bbpipe_archiver_waiting_segments"] >= 1
    assert values["bbpipe_archiver_wait_seconds"] >= 120

    # At worst, a check just misses the first half of the limit, and the next one has to watch for all of it.
    assert "OnCalendar=minutely" in (CHECKOUT / "configs/bbpipe-status.timer").read_text()
    minutes = int(1 + 1.5 * Monitoring().max_wait_seconds / 60)
    [name] = [each for each in samples if each.startswith("bbpipe_archiver_ok")]
    firing = {
        "expr": 'count(ALERTS{alertstate="firing", alertname="WalArchiverFails"})',
        "eval_time": "5m",
        "exp_samples": [{"labels": "{}", "value": 1}],
    }
    series = [{"series": name, "values": "1 " * (minutes + 1) + f"{samples[name]} " * 5}]
    trial = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    rules = str(CHECKOUT / "configs/bbpipe-alerts.yml")
    (workdir / "trial.yml").write_text(json.dumps({"rule_files": [rules], "tests": [trial]}))
    subprocess.run(["promtool", "test", "rules", workdir / "trial.yml"], check=True)


def test_place_without_wal_is_not_well_beside_a_server_that_archives(new_cluster, workdir):
    source, place = new_cluster(initdb_args=SMALL_SEGMENTS), workdir / "place"
    bbpipe("backup", source.dsn, place / "first")
    assert ask(place, source, SOON)["ok"]

    source.sql("SELECT pg_create_physical_replication_slot('bbpipe_archive', true)")
    assert "bbpipe_archive" in alarms(ask(place, source, SOON))

    source.sql("SELECT pg_drop_replication_slot('bbpipe_archive')")
    source.configure(pushing_to(workdir / "plcae"))
    archive_now(source.start())
    assert "this place has no WAL" in alarms(ask(place, source))


def test_archive_that_is_ahead_of_its_primary_is_not_well(server, place, new_cluster, workdir):
    prepare(server, place)
    archive_now(server)
    server.stop()
    twin = new_cluster.adopt(snapshot(server, workdir / "twin"))
    server.start()
    archive_now(twin)
    assert "which this primary has not written" in alarms(ask(place, server))
