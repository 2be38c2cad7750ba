"""bbpipe is a good guest: it talks to one server, leaves nothing behind there, and needs no English of it."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack

import psycopg
import pytest

from harness.account import scratch_dir
from harness.cluster import Cluster
from harness.command import ONE_SHOT, Running, bbpipe
from harness.pooler import pgbouncer
from harness.proof import assert_restores, verifybackup
from harness.relay import Balancer, Message, Relay, in_another_language
from harness.waiting import wait_until

SLOTS = "SELECT slot_name FROM pg_replication_slots"
BACKUPS = "SELECT phase FROM pg_stat_progress_basebackup"
STAND_IN = {"program": "bbpipe-basebackup", "check": False}
LOCAL, FETCH = ["--set=source.type=local"], ["--set=wal.method=fetch"]


@pytest.fixture(scope="module")
def pair(postgres):
    """A primary and its standby."""
    with scratch_dir() as home, Cluster.create(postgres, home / "first") as first:
        yield first, first.make_standby()


@pytest.fixture
def thrifty(postgres, new_cluster):
    """Makes a server with WAL segments of 1 MB, which keeps none that a replication slot does not hold."""
    no_summaries = {"summarize_wal": "off"} if postgres.major >= 17 else {}
    return lambda **settings: new_cluster(settings=no_summaries | settings, initdb_args=["--wal-segsize=1"])


def run(dsn, path, *options):
    """The arguments for a copy into a directory."""
    settings = ["source.type=replication", f"source.dsn={dsn}", "target.type=directory", f"target.path={path}"]
    return ["run", "--config=/dev/null", *(f"--set={setting}" for setting in settings), *options]


def hosts(*servers):
    ports = ",".join(str(server.port) for server in servers)
    return f"host={','.join('127.0.0.1' for _ in servers)} port={ports} user=postgres"


def with_file(path, replacement):
    """A command prefix under which another file or directory stands in the place of one of the system's."""
    return ["unshare", "--mount", "sh", "-c", f'mount --bind {replacement} {path} && exec "$@"', "sh"]


def primary_conninfo(copy):
    lines = (copy / "postgresql.auto.conf").read_text().splitlines()
    setting = [line for line in lines if line.startswith("primary_conninfo")][-1]
    options = psycopg.conninfo.conninfo_to_dict(setting.partition(" = ")[2][1:-1].replace("''", "'"))
    return {name: value for name, value in options.items() if name != "passfile"}


def write_wal(cluster, segments):
    for _ in range(segments):
        cluster.sql("SELECT pg_logical_emit_message(true, 'filler', ''), pg_switch_wal()")


@pytest.mark.needs("pgbouncer")
@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_pooler_is_refused_before_anything_is_set(mode, primary, workdir):
    changed = "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'"
    with pgbouncer(primary, mode) as dsn:
        for options in (LOCAL, [*LOCAL, f"--set=source.pgdata={primary.datadir}"], FETCH):
            result = bbpipe(*run(dsn, workdir / "copy", *options), check=False)
            assert (result.returncode, "connection pooler" in result.stderr) == (1, True), result.stderr
        with psycopg.connect(dsn, dbname="postgres") as application:
            assert application.execute(changed).fetchall() == []
        assert (primary.sql(SLOTS), os.listdir(workdir)) == ([], [])


class Refusing(Relay):
    """Makes the server refuse each statement that sets one of these, as it refuses a value that its platform lacks."""

    names = (b"client_connection_check_interval", b"lock_timeout", b"default_transaction_isolation")

    def answer(self, link):
        if is_refused := link.query.startswith(b"SET") and any(name in link.query for name in self.names):
            link.server.sendall(bytes(Message(b"Q", link.query + b"; SET lock_timeout = 'never'\0")))
        return is_refused


@pytest.mark.parametrize("options", [["--connections=2"], LOCAL], ids=["sql", "local"])
def test_optional_settings_that_are_refused_are_gone_without(options, postgres, pair, workdir):
    with Refusing(pair[0].port) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", "--set=io.sync=off", *options)
    assert "going on without setting lock_timeout" in result.stderr
    assert ("without setting client_connection_check_interval" in result.stderr) == (postgres.major >= 14)
    assert "SET statement_timeout = '0'" in relay.queries
    assert_restores(postgres, workdir / "copy", pair[0])


def test_local_works_through_a_plain_proxy_and_drops_its_slot(postgres, pair, workdir):
    source = pair[0]
    for path, options in (("copy", []), ("dry", ["--dry-run"])):
        with Relay(source.port) as relay:
            bbpipe(*run(relay.dsn, workdir / path, *LOCAL, *options))
            assert (any("pg_drop_replication_slot" in query for query in relay.queries), source.sql(SLOTS)) == (
                True,
                [],
            )
    verifybackup(postgres, workdir / "copy")


def test_all_connections_reach_one_of_several_hosts(pair, workdir):
    for number in range(2):
        with Relay(pair[0].port) as first, Relay(pair[1].port) as second:
            dsn = f"{hosts(first, second)} sslmode=disable load_balance_hosts=random"
            bbpipe("clone", dsn, workdir / str(number), "--standby", "--set=io.sync=off")
        assert sorted([bool(first.links), bool(second.links)]) == [False, True]
        written = primary_conninfo(workdir / str(number))
        assert written == psycopg.conninfo.conninfo_to_dict(dsn)


def test_local_finds_the_data_directory_of_the_server_that_it_has_chosen(pair, workdir):
    for _ in range(3):
        with Relay(pair[0].port) as first, Relay(pair[1].port) as second:
            bbpipe(*run(f"{hosts(first, second)} load_balance_hosts=random", workdir / "copy", *LOCAL, "--dry-run"))
        assert sorted([bool(first.links), bool(second.links)]) == [False, True]


def test_wish_for_a_standby_is_met_and_passed_on(pair, workdir):
    dsn = f"{hosts(*pair)} target_session_attrs=read-only"
    bbpipe("clone", dsn, workdir / "copy", "--standby", "--set=io.sync=off")
    assert "BACKUP FROM: standby" in (workdir / "copy/backup_label").read_text()
    assert primary_conninfo(workdir / "copy")["target_session_attrs"] == "read-only"


@pytest.mark.root
def test_all_connections_reach_one_address_of_a_name(pair, workdir):
    (names := workdir / "hosts").write_text("127.0.0.1 db.test\n127.0.0.2 db.test\n")
    with Relay(pair[0].port) as first, Relay(pair[1].port, listen_on=("127.0.0.2", first.port)) as second:
        dsn = f"host=db.test port={first.port} user=postgres load_balance_hosts=random"
        options = ["--standby", "--set=io.sync=off"]
        bbpipe("clone", dsn, workdir / "copy", *options, wrapper=with_file("/etc/hosts", names))
    assert sorted([bool(first.links), bool(second.links)]) == [False, True]
    assert primary_conninfo(workdir / "copy") == psycopg.conninfo.conninfo_to_dict(dsn)


def test_one_address_costs_no_extra_connection(pair, workdir):
    with Relay(pair[0].port) as relay:
        bbpipe("clone", relay.dsn, workdir / "copy", "--dry-run", "--set=target.resume=false")
    # A connection that only chooses the server sends no query.
    assert {bool(link.query) for link in relay.links} == {True}


def test_slot_is_found_again_among_several_hosts(pair, workdir):
    dsn, slow = f"{hosts(*pair)} load_balance_hosts=random", ["--slot=s1", "--set=source.max_rate=1MB/s"]

    def slots():
        return [server.sql(SLOTS) for server in pair]

    def interrupt(number, *options):
        with Running("clone", dsn, workdir / "copy", *slow, *options) as running:
            wait_until(lambda: any(server.sql(BACKUPS) for server in pair), "the backup")
            running.send_signal(number)
            running.wait()
        wait_until(lambda: not any(server.sql(BACKUPS) for server in pair), "the backup to end")

    interrupt(signal.SIGINT, *ONE_SHOT)
    assert slots() == [[], []]

    pair[1].sql("SELECT pg_create_physical_replication_slot('s1')")
    for _ in range(3):
        plan = bbpipe("clone", dsn, workdir / "copy", "--set=wal.slot=s1", "--dry-run").stderr
        assert f"server: 127.0.0.1, port {pair[1].port}" in plan
    pair[1].sql("SELECT pg_drop_replication_slot('s1')")

    with Running("clone", pair[1].dsn, workdir / "copy", *slow):
        wait_until(lambda: pair[1].sql(BACKUPS), "the backup")
    wait_until(lambda: not pair[1].sql("TABLE pg_stat_replication"), "the senders to end")
    assert slots() == [[], [("s1",)]]
    bbpipe("discard", workdir / "copy", "--dsn", hosts(*pair))
    assert slots() == [[], []]


@pytest.mark.parametrize("options", [[], ["--slot=s1"], ["--set=wal.temporary_slot=false"]])
def test_balancer_that_splits_data_and_wal_is_caught(options, pair, workdir):
    # The planner's SQL connection comes first. Of the stages' connections, only the first goes to the primary.
    with Balancer(pair[1].port, pair[0].port, pair[1].port, pair[1].port) as balancer:
        result = bbpipe("clone", balancer.dsn, workdir / "copy", "--set=io.sync=off", *ONE_SHOT, *options, check=False)
    assert (result.returncode, "reached different servers" in result.stderr) == (1, True), result.stderr
    assert not any(query.startswith(("BASE_BACKUP", 'CREATE_REPLICATION_SLOT "s1"')) for query in balancer.queries)


@pytest.fixture
def slow_to_compress(new_cluster):
    """A server that takes minutes to gzip one file, which comes first because it is in a tablespace."""
    source = new_cluster()
    oid = source.add_tablespace("space", source.datadir.with_name("space"))
    [folder] = (source.datadir / f"pg_tblspc/{oid}").iterdir()
    two_letters = bytes(b"ab"[number % 2] for number in range(256))
    (folder / "slow").write_bytes(os.urandom(1 << 20).translate(two_letters) * 60)
    return source


@pytest.mark.pg(15)
@pytest.mark.on_demand("rest")
def test_diagnose_cancels_a_backup_that_the_server_is_compressing(slow_to_compress):
    job = ["source.type=replication", f"source.dsn={slow_to_compress.socket_dsn}", "source.compression=gzip:9"]
    options = [f"--set={setting}" for setting in [*job, "target.type=blackhole"]]
    bbpipe("diagnose", "--config=/dev/null", *options, "--seconds=1")
    wait_until(lambda: not slow_to_compress.sql(BACKUPS), "the backups to end", 3)


@pytest.mark.pg(15)
@pytest.mark.sampled
def test_server_stops_compressing_even_for_a_killed_run(slow_to_compress):
    source = slow_to_compress
    options = ["-d", source.dsn, "-cfast", "-Xnone", "--target=blackhole", "--compress=gzip:9"]
    with Running(*options, program="bbpipe-basebackup") as running:
        wait_until(lambda: source.sql(f"{BACKUPS} WHERE backup_streamed > 3e5"), "the slow file")
        running.signal_stage("receive", signal.SIGKILL)
        assert running.wait().returncode == 1
    wait_until(lambda: not source.sql(BACKUPS), "the backup to end", 30)


@pytest.mark.parametrize("options", [FETCH, LOCAL], ids=["replication", "local"])
def test_interrupted_run_leaves_nobody_waiting_for_the_checkpoint(options, new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 100000)")
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event IN ('CheckpointStart', 'CheckpointDone')"
    with Running(*run(source.dsn, workdir / "copy", "--set=source.checkpoint=spread", *options)) as running:
        wait_until(lambda: source.sql(waiting), "the wait for the checkpoint")
        running.send_signal(signal.SIGINT)
        assert running.wait().returncode == 130
    wait_until(lambda: not source.sql(waiting) and not source.sql(SLOTS), "the backup to end", 3)
    assert "canceling statement due to user request" in source.log()


def test_failed_run_leaves_nobody_waiting_for_the_archiver(new_cluster, workdir):
    source = new_cluster(settings={"archive_mode": "on", "archive_command": "false"})
    options = ["--set=wal.method=none", "--no-archive", *ONE_SHOT]
    with Relay(source.port) as relay, Running("clone", relay.dsn, workdir / "copy", *options) as running:
        wait_until(lambda: source.sql(BACKUPS) == [("waiting for wal archiving to finish",)], "the wait")
        relay.cut()
        assert running.wait().returncode == 1
    wait_until(lambda: not source.sql(BACKUPS), "the backup to end", 3)


@pytest.mark.pg(18)
@pytest.mark.parametrize("options", [FETCH, LOCAL], ids=["fetch", "local"])
@pytest.mark.sampled
def test_slot_does_not_count_as_idle(options, postgres, thrifty, workdir):
    source = thrifty(idle_replication_slot_timeout="1s")
    with Running(*run(source.dsn, workdir / "copy", "--set=source.max_rate=8MB/s", *options)) as running:
        wait_until((workdir / "copy/base").exists, "the copy to begin")
        time.sleep(1.3)
        for _ in range(2):
            write_wal(source, 3)
            source.sql("CHECKPOINT")
        assert source.sql(SLOTS), "the backup ended too soon to prove anything"
        result = running.wait()
    assert (result.returncode, "slot" in result.stderr, source.sql(SLOTS)) == (0, False, []), result.stderr
    verifybackup(postgres, workdir / "copy")


@pytest.mark.pg(18)
def test_idle_timeout_is_named_if_there_is_no_second_wal_sender(new_cluster, workdir):
    source = new_cluster(settings={"idle_replication_slot_timeout": "1h", "max_wal_senders": 1})
    result = bbpipe(*run(source.dsn, workdir / "copy", *FETCH, "--set=io.sync=off"))
    assert "warning: idle_replication_slot_timeout can end this backup" in result.stderr


def test_backups_own_checkpoint_does_not_cost_it_its_slot(postgres, thrifty, workdir):
    source = thrifty(max_slot_wal_keep_size="4MB", max_wal_size="1GB")
    for number, options in enumerate((FETCH, LOCAL, [], ["--set=wal.slot=s1", "--set=wal.create_slot=true"])):
        write_wal(source, 8)
        result = bbpipe(*run(source.dsn, workdir / str(number), "--set=io.sync=off", *ONE_SHOT, *options))
        assert ("max_slot_wal_keep_size is 4MB" in result.stderr) == (options is FETCH)
        verifybackup(postgres, workdir / str(number))
    assert source.sql("SELECT slot_name, wal_status FROM pg_replication_slots") == [("s1", "reserved")]


@pytest.mark.on_demand("rest")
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
            report = bbpipe(*run(f"{relay.dsn} {words}", workdir / "copy", *options, "--json"), check=False).report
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
        Running(*run(relay.dsn, workdir / "copy", *LOCAL, slow)) as running,
    ):
        wait_until((workdir / "copy/base").exists, "the copy to begin")
        source.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots")
        result = running.wait()
    assert "error: the server ended the connection: SNGNY" in result.stderr


@pytest.fixture(scope="module")
def forgetful(postgres):
    """A server on its second timeline that has lost that timeline's history file, and a backup from before."""
    with scratch_dir() as home, Cluster.create(postgres, home / "first") as first:
        server = first.make_standby()
        server.promote()
        server.sql("CREATE TABLE t AS SELECT 1")
        bbpipe("clone", server.dsn, home / "earlier", "--set=io.sync=off")
        (server.datadir / "pg_wal/00000002.history").unlink()
        yield server, home / "earlier"


@pytest.mark.parametrize("options", [[], FETCH, LOCAL], ids=["stream", "fetch", "local"])
@pytest.mark.sampled
def test_full_copy_needs_no_history_file(options, postgres, forgetful, workdir):
    source, _ = forgetful
    result = bbpipe(*run(source.dsn, workdir / "copy", *options))
    assert "lacks pg_wal/00000002.history" in result.stderr
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.pg(17)
@pytest.mark.parametrize("options", [[], LOCAL], ids=["replication", "local"])
def test_incremental_names_the_missing_history_file(options, forgetful, workdir):
    source, earlier = forgetful
    arguments = run(source.dsn, workdir / "copy", f"--set=source.incremental_from={earlier}", *options, "--json")
    [error] = bbpipe(*arguments, check=False).report["errors"]
    assert ("pg_wal/00000002.history" in error["message"], "put that file back" in error["hint"]) == (True, True)
    said = bbpipe("backup", source.dsn, workdir / "place/1", "--incremental-from=latest", *options).stderr
    assert "taking a full backup" in said


@pytest.mark.root
def test_system_certificates_are_those_of_the_system(new_cluster, workdir):
    source = new_cluster()
    certificates = source.enable_tls()
    (trusted := workdir / "certs").mkdir()
    (trusted / "ca.pem").write_bytes(certificates.ca.read_bytes())
    subprocess.run(["openssl", "rehash", trusted], check=True)
    arguments = ["clone", f"{source.dsn} sslrootcert=system", workdir / "copy", "--dry-run"]
    unset = ["env", "-uSSL_CERT_FILE", "-uSSL_CERT_DIR"]
    bbpipe(*arguments, wrapper=[*unset, *with_file("/etc/ssl/certs", trusted)])
    refused = bbpipe(*arguments, wrapper=unset, check=False)
    assert (refused.returncode, "hint: check sslmode, sslrootcert" in refused.stderr) == (1, True), refused.stderr


def test_database_comes_from_the_environment_or_the_service(new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE DATABASE app")
    source.set_hba("host app all all trust", "host replication all all trust")
    (services := workdir / "services").write_text("[db]\ndbname=app\n")
    ways = [
        (source.dsn, {"PGDATABASE": "app"}),
        (f"{source.dsn} service=db", {"PGDATABASE": "absent"}),
        (source.dsn, {"PGSERVICE": "db"}),
        (f"{source.dsn} dbname=app", {"PGDATABASE": "absent"}),
    ]
    for dsn, env in ways:
        bbpipe(*run(dsn, workdir / "copy", *LOCAL, "--dry-run"), env={"PGSERVICEFILE": services, **env})
    assert "pg_hba.conf" in bbpipe(*run(source.dsn, workdir / "copy", *LOCAL), check=False).stderr
    bbpipe("clone", source.dsn, workdir / "copy", "--standby", "--set=io.sync=off", env={"PGDATABASE": "app"})
    assert primary_conninfo(workdir / "copy")["dbname"] == "app"


@pytest.mark.pg(15)
@pytest.mark.parametrize("spec", ["gzip:", "gzip:LEVEL=1", "gzip:level=1 ", "gzip:1', WAL) --", "none:1"])
def test_server_judges_its_compression_spec(spec, pair, workdir):
    options = ["-d", pair[0].dsn, "-D", workdir / "copy", "-cfast", "-Ft", f"--compress=server-{spec}"]
    stock = subprocess.run(pair[0].command("pg_basebackup", *options), capture_output=True, text=True)
    answer = stock.stderr.splitlines()[0].partition("ERROR:")[2]
    result = bbpipe(*options, **STAND_IN)
    assert (result.returncode, "compression" in answer, answer in result.stderr) == (1, True, True), result.stderr
