"""A drill proves a recovery, and nothing that the copy holds can reach beyond the scratch folder."""

import os
import random
import signal
import subprocess

import pytest

from harness.account import as_server_account, make_server_dir
from harness.archiving import archive_now, pushing_to, stored_path
from harness.cluster import SMALL_SEGMENTS
from harness.command import Running, bbpipe
from harness.damage import put_rubbish
from harness.marks import mark
from harness.trees import is_running, listing
from harness.waiting import wait_until

pytestmark = pytest.mark.needs("bwrap")
MARKS = "--query=SELECT array_agg(number ORDER BY number) FROM marks"


@pytest.fixture
def drill(postgres, workdir):
    def drill(place, *options, **how):
        result = bbpipe("drill", place, workdir / "scratch", "--bindir", postgres.bindir, "--json", *options, **how)
        assert not (workdir / "scratch").exists()
        assert not list(workdir.glob("place/bbpipe-holds/*"))
        return result

    return drill


def last_drill(place, **how):
    return bbpipe("status", place, "--json", check=False, **how).report["clusters"][0]["last_drill"]


@pytest.mark.parametrize("user", ["caller", "server"])
def test_copy_reaches_nothing_outside_the_scratch_folder(user, drill, server, place, workdir):
    outside = make_server_dir(workdir / "outside")
    server.add_tablespace("old", outside / "old")
    for name in ("recovery_end_command", "archive_cleanup_command", "ssl_passphrase_command"):
        server.sql(f"ALTER SYSTEM SET {name} = 'touch {outside}/{name}'")
    server.configure({"logging_collector": "on", "log_directory": outside, "external_pid_file": outside / "pid"})
    server.sql(
        "CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''it ran''; END'; "
        "CREATE TABLE in_old TABLESPACE old AS SELECT 1 AS one"
    )
    wrapper = as_server_account() if user == "server" else []
    bbpipe("backup", server.dsn, place / "a", "--compress=lz4", wrapper=wrapper)
    server.add_tablespace("new", outside / "new")
    server.sql("CREATE TABLE in_new TABLESPACE new AS SELECT 2 AS two")
    server.sql("CREATE EVENT TRIGGER refuse ON ddl_command_start EXECUTE FUNCTION refuse()")
    mark(server, 1)
    archive_now(server)
    before = {path: path.stat().st_mtime_ns for path in outside.rglob("*")}, listing(place)

    escapes = f"touch {outside}/file || touch /usr/file || touch /file || test -e /tmp/.s.PGSQL.{server.port} || "
    escapes += f'test -e {place} || bash -c ": </dev/tcp/127.0.0.1/{server.port}" || echo confined'
    query = (
        f"CREATE TEMP TABLE said (line text); COPY said FROM PROGRAM '{escapes}'; "
        "SELECT (TABLE said), (TABLE in_old), (TABLE in_new), (TABLE marks), current_setting('archive_mode')"
    )
    report = drill(place, "--query", query, "--no-record", wrapper=wrapper).report
    assert report["query_rows"] == [["confined", "1", "2", "1", "off"]]
    assert ({path: path.stat().st_mtime_ns for path in outside.rglob("*")}, listing(place)) == before


@pytest.mark.slow
@pytest.mark.pg(14)
def test_drill_of_an_encrypted_place_in_s3_is_timed_and_recorded(drill, new_cluster, s3, key, keys):
    place, encrypted = s3.place(), f"--encrypt-to={key.recipient}"
    settings = {**pushing_to(place, encrypted), "max_prepared_transactions": 2}
    server = new_cluster(settings=settings, initdb_args=SMALL_SEGMENTS, start=False).start(environment=s3.env)
    server.sql("CREATE TABLE marks (number int); CREATE TABLE locked ()")
    bbpipe("backup", server.dsn, f"{place}/{{time}}", "--compress=lz4", encrypted, env=s3.env)
    first = mark(server, 1)
    mark(server, 2)
    server.sql("BEGIN; LOCK locked; PREPARE TRANSACTION 'it''s open'")
    archive_now(server)
    identity = f"--identity={key.path}"
    assert drill(place, identity, MARKS, f"--target-time={first.time}", env=s3.env).report["query_rows"] == [["[1]"]]
    report = drill(place, identity, MARKS, env=s3.env).report
    assert (report["query_rows"], report["checked_by"]) == ([["[1, 2]"]], "pg_amcheck")
    assert 0 < report["restore_seconds"] < report["recovery_time_seconds"] < report["seconds"]
    assert last_drill(place, env=s3.env)["recovery_time_seconds"] == report["recovery_time_seconds"]
    keyless = drill(place, env=s3.env, check=False)
    assert (keyless.returncode, "the drill cannot start on this host" in keyless.stderr) == (4, True)
    assert drill(place, f"--target-time={first.time}", env=s3.env, check=False).returncode == 4
    assert last_drill(place, env=s3.env)["ok"] is True
    assert drill(place, f"--identity={keys[1].path}", env=s3.env, check=False).returncode == 4
    assert last_drill(place, env=s3.env)["ok"] is False


@pytest.mark.slow
@pytest.mark.pg(14)
def test_damage_that_no_checksum_shows_fails_the_drill_and_the_status(drill, new_cluster, place):
    server = new_cluster(checksums=False, initdb_args=SMALL_SEGMENTS)
    server.sql("CREATE TABLE t AS SELECT generate_series(1, 5000) AS n")
    bbpipe("backup", server.dsn, place / "a", "--compress=lz4")
    failed = drill(place, "--query=SELECT count(*) > 9000 FROM t", check=False)
    assert (failed.returncode, "has given false" in failed.stderr) == (1, True)

    path = server.datadir / server.path_of("t")
    server.stop()
    put_rubbish(path, 3, random.Random(1))
    bbpipe("backup", server.start().dsn, place / "b", "--compress=lz4")
    failed = drill(place, check=False)
    assert (failed.returncode, failed.report["backup"]) == (3, str(place / "b"))
    assert "the last drill failed: pg_amcheck has found damage" in bbpipe("status", place, check=False).stdout


def test_archive_that_cannot_be_replayed_to_its_end_fails_the_drill(drill, server, place):
    bbpipe("backup", server.dsn, place / "a", "--compress=lz4")
    mark(server, 1)
    damaged = stored_path(place, archive_now(server))
    mark(server, 2)
    archive_now(server)
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    failed = drill(place, check=False)
    assert (failed.returncode, "does not match its checksum" in failed.stderr) == (1, True)
    damaged.unlink()
    failed = drill(place, check=False)
    assert (failed.returncode, failed.report["findings"][0]["code"]) == (1, "wal-gap")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopped_drill_leaves_no_server_and_the_next_removes_its_files(number, postgres, primary, place, workdir):
    bbpipe("backup", primary.dsn, place / "a", "--compress=lz4")
    (scratch := make_server_dir(workdir / "scratch")).joinpath("bbpipe-drill-mine").mkdir()
    command = ["drill", place, scratch, "--bindir", postgres.bindir]
    with Running(*command, "--query=SELECT pg_sleep(60)") as running:
        wait_until(lambda: any(title.endswith("SELECT") for title in running.descendants().values()), "a query")
        pids = running.descendants()
        running.send_signal(number)
        assert running.wait(30).returncode in (128 + number, -number)
    wait_until(lambda: not any(map(is_running, pids)), "the server to end")
    assert last_drill(place) is None
    if number == signal.SIGKILL:
        assert "the drill passed" in bbpipe(*command).stdout
    assert [path.name for path in scratch.iterdir()] == ["bbpipe-drill-mine"]


def test_drill_whose_server_never_starts_leaves_no_hold(drill, server, place):
    bbpipe("backup", server.dsn, place / "a", "--compress=lz4")
    mark(server, 1)
    archive_now(server)
    before = listing(place)
    failed = drill(place, "--setting=no_such_setting=1", "--no-record", check=False)
    assert (failed.returncode, "the server did not recover" in failed.stderr, listing(place)) == (1, True, before)


def test_host_that_is_unfit_is_refused_before_anything_is_restored(drill, primary, place, workdir):
    bbpipe("backup", primary.dsn, place / "a", "--compress=lz4")
    assert "no PostgreSQL" in drill(place, "--bindir", workdir, check=False).stderr
    assert "install the package bubblewrap" in drill(place, env={"PATH": "/nowhere"}, check=False).stderr
    assert "sets archive_mode itself" in drill(place, "--setting=Archive_Mode=on", check=False).stderr
    assert last_drill(place) is None


@pytest.mark.slow
@pytest.mark.pg(14)
def test_settings_of_a_database_neither_hide_damage_nor_stop_the_checks(drill, new_cluster, place):
    server = new_cluster(checksums=False, initdb_args=SMALL_SEGMENTS)
    server.sql("CREATE ROLE app; CREATE SCHEMA shop; CREATE TABLE shop.t AS SELECT generate_series(1, 5000) AS n")
    path = server.datadir / server.path_of("shop.t")
    for setting in ("role = app", "search_path = shop", "zero_damaged_pages = on"):
        server.sql(f"SET ROLE NONE; ALTER DATABASE postgres SET {setting}")
    bbpipe("backup", server.dsn, place / "a", "--compress=lz4")
    assert drill(place, "--query=SELECT count(*) FROM t").report["query_rows"] == [["5000"]]

    server.stop()
    with path.open("r+b") as file:
        file.write(b"?" * 24)
    bbpipe("backup", server.start().dsn, place / "b", "--compress=lz4")
    assert drill(place, check=False).returncode == 3


@pytest.mark.pg(14)
def test_index_that_needs_a_search_path_is_not_called_damaged(drill, server, place):
    server.sql(
        "CREATE FUNCTION inner_one(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1'; "
        "CREATE FUNCTION outer_one(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN inner_one($1); END'; "
        "CREATE INDEX ON marks (outer_one(number))"
    )
    mark(server, 1)
    bbpipe("backup", server.dsn, place / "a", "--compress=lz4")
    failed = drill(place, check=False)
    assert (failed.returncode, "ALTER FUNCTION" in failed.stderr) == (1, True)


@pytest.mark.slow
def test_drill_does_not_make_do_with_less_than_the_latest_backup_and_its_wal(drill, server, place):
    for number, name in enumerate("ab"):
        backup = bbpipe("backup", server.dsn, place / name, "--compress=lz4", "--json").report
        mark(server, number)
        archive_now(server)
    (place / "b/pg_wal.tar").rename(place / "aside")
    failed = drill(place, check=False)
    assert (failed.returncode, "/b is passed over" in failed.stderr) == (3, True)

    (place / "aside").rename(place / "b/pg_wal.tar")
    stored_path(place, server.value("SELECT pg_walfile_name(%s::pg_lsn)", [backup["end_lsn"]])).unlink()
    failed = drill(place, check=False)
    assert (failed.returncode, failed.report["findings"][0]["code"]) == (1, "wal-gap")
    assert "is not recorded" in drill(place, "--no-wal-archive").stderr
    assert last_drill(place)["ok"] is False


def test_invalid_page_fails_the_drill_on_any_version(drill, new_cluster, place):
    server = new_cluster(checksums=False, initdb_args=SMALL_SEGMENTS)
    server.sql("CREATE TABLE t AS SELECT generate_series(1, 5000) AS n")
    path = server.datadir / server.path_of("t")
    server.stop()
    with path.open("r+b") as file:
        file.write(b"?" * 24)
    bbpipe("backup", server.start().dsn, place / "a", "--compress=lz4")
    failed = drill(place, check=False)
    assert (failed.report["ok"], "invalid page" in failed.stderr) == (False, True)


@pytest.mark.pg(14)
@pytest.mark.parametrize("encoding", ["SQL_ASCII", "UTF8"])
def test_odd_names_encodings_and_event_triggers_do_not_fail_a_drill(encoding, drill, new_cluster, place):
    initdb_args = [*SMALL_SEGMENTS, f"--encoding={encoding}", "--locale=C"]
    server = new_cluster(settings={"max_prepared_transactions": 3}, initdb_args=initdb_args)

    def psql(dbname, *statements):
        commands = [f"--command={each}" for each in statements]
        environment = {**os.environ, "PGDATABASE": dbname}
        command = [server.postgres.bindir / "psql", "-X", "-vON_ERROR_STOP=1", server.dsn, *commands]
        subprocess.run(command, env=environment, check=True, capture_output=True)

    quoted, in_latin1 = "it's a=b\\ é", os.fsdecode(b"caf\xe9")
    psql("postgres", f'CREATE DATABASE "{quoted}" TEMPLATE template0 ENCODING LATIN1')
    psql(quoted, f'CREATE DATABASE "{in_latin1}" TEMPLATE template0 ENCODING SQL_ASCII')
    for dbname, word in (("postgres", "é"), (quoted, in_latin1), (in_latin1, in_latin1)):
        psql(
            dbname,
            f"CREATE TABLE t AS SELECT '{word}' AS word; CREATE TABLE locked ()",
            "CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no DDL''; END'",
            "CREATE EVENT TRIGGER refuse ON ddl_command_start EXECUTE FUNCTION refuse()",
            "ALTER EVENT TRIGGER refuse ENABLE ALWAYS",
            f"BEGIN; LOCK locked; PREPARE TRANSACTION '{word} \\ {len(dbname)}'",
        )
    bbpipe("backup", server.dsn, place / "a", "--compress=lz4")
    dbname, word = ("postgres", "é") if encoding == "SQL_ASCII" else (quoted, "café")
    report = drill(place, "--dbname", dbname, f"--query=SELECT word AS é FROM t WHERE word = '{word}'").report
    assert report["query_rows"] == [[word]]


def test_database_that_allows_no_connections_is_checked_too(drill, new_cluster, place):
    server = new_cluster(checksums=False, initdb_args=SMALL_SEGMENTS)
    server.sql("CREATE TABLE t AS SELECT generate_series(1, 5000) AS n")
    path = server.datadir / server.path_of("t")
    server.sql("ALTER DATABASE postgres ALLOW_CONNECTIONS false", dbname="template1")
    server.sql("CHECKPOINT", dbname="template1")
    put_rubbish(path, 3, random.Random(1))
    bbpipe("backup", server.dsn, place / "a", "--compress=lz4")
    assert drill(place, check=False).returncode == 3
