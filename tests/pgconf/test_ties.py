"""A copy that does not replace its source cannot reach into its source's world, and does not wait on it."""

import shutil

import pytest

from bbpipe.pgconf.ties import TIES, Tie, rules_of
from bbpipe.pgformats.recovery import TARGET_DEFAULTS
from harness.account import give_to_server, make_server_dir, scratch_dir
from harness.archiving import archive_now, recovered
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.marks import mark, marking_server, marks_in
from harness.postgres import installations
from harness.proof import assert_restores, settings_in, verifybackup
from harness.waiting import wait_until

QUICK = "--set=io.sync=off"
COULD_TIE = """
    SELECT lower(name) FROM pg_settings
    WHERE vartype = 'string' OR category ~ '^(Replication|File Locations|Write-Ahead Log / (Archiv|Recovery))'
"""
# How the server is reached, or known in logs. These stay, as a lock keeps a copy from taking a running source's.
ADDRESSES = """
    listen_addresses port unix_socket_directories unix_socket_group bonjour_name cluster_name log_destination
    syslog_ident event_source
"""
# What the server loads or runs for its own needs. These stay, as the data may be unreadable without them.
CODE = """
    shared_preload_libraries session_preload_libraries local_preload_libraries dynamic_library_path
    extension_control_path extension_destdir jit_provider oauth_validator_libraries output_plugin_libraries
    ssl_passphrase_command
"""
# These only tune the server, or one of the ties.
TUNING = """
    application_name archive_timeout backtrace_functions client_encoding config_file createrole_self_grant datestyle
    debug_io_direct default_table_access_method default_tablespace default_text_search_config hot_standby
    idle_replication_slot_timeout lc_collate lc_ctype lc_messages lc_monetary lc_numeric lc_time log_connections
    log_line_prefix log_min_messages log_timezone max_active_replication_origins
    max_parallel_apply_workers_per_subscription max_repack_replication_slots max_replication_slots
    max_slot_wal_keep_size max_standby_archive_delay max_standby_streaming_delay max_sync_workers_per_subscription
    max_wal_senders recovery_min_apply_delay recovery_prefetch restrict_nonsystem_relation_kind search_path
    server_encoding server_version ssl_ciphers ssl_ecdh_curve ssl_groups ssl_library ssl_tls13_ciphers
    temp_tablespaces timezone timezone_abbreviations track_commit_timestamp vacuum_defer_cleanup_age
    wal_consistency_checking wal_decode_buffer_size wal_keep_size wal_receiver_create_temp_slot
    wal_receiver_status_interval wal_receiver_timeout wal_retrieve_retry_interval wal_sender_shutdown_timeout
    wal_sender_timeout
"""
CLASSED = {*TIES, *TARGET_DEFAULTS, *(ADDRESSES + CODE + TUNING).split()}


@pytest.mark.parametrize("version", installations(), ids=lambda each: str(each.major))
def test_every_setting_that_could_tie_a_copy_is_classed(version, workdir):
    with Cluster.create(version, workdir / "data", {}, SMALL_SEGMENTS) as server:
        assert [name for (name,) in server.sql(COULD_TIE) if name not in CLASSED] == []
        defaults = dict(server.sql("SELECT name, coalesce(boot_val, '') FROM pg_settings"))
    rules = rules_of(*Tie, major=version.major)
    assert rules.keys() == {name for name in defaults if name in TIES}
    for name, rule in rules_of(Tie.DUTY, Tie.POSSESSION, Tie.UPSTREAM, Tie.WRITTEN_PATH, major=version.major).items():
        assert (rule.default or rule.harmless) == defaults[name], name


@pytest.fixture(scope="module")
def tied(postgres):
    """A server with every tie that it can have. All that it touches outside lies in `world`, beside it."""
    with scratch_dir() as home, Cluster.create(postgres, home / "data", {}, SMALL_SEGMENTS) as cluster:
        cluster.sql("CREATE TABLE t AS SELECT generate_series(1, 100) AS n")
        world = make_server_dir(home / "world")
        cluster.ties = {
            "archive_mode": "always",
            "archive_command": "true s3cret",
            "archive_cleanup_command": f"touch {world}/cleaned",
            "recovery_end_command": f"touch {world}/ended",
            "restore_command": "false s3cret",
            "primary_conninfo": f"{cluster.dsn} password=s3cret application_name=sync",
            "primary_slot_name": "taken",
            "hot_standby_feedback": "on",
            "synchronous_standby_names": "sync",
            "external_pid_file": f"{world}/pid",
            "log_directory": f"{world}/logs",
        }
        if postgres.major >= 17:
            cluster.ties |= {"synchronized_standby_slots": "taken", "sync_replication_slots": "on"}
        if postgres.major < 16:
            cluster.ties["promote_trigger_file"] = f"{world}/promote"
        if postgres.major < 15:
            cluster.ties["stats_temp_directory"] = str(make_server_dir(home / "statistics"))
        cluster.sql("SELECT pg_create_physical_replication_slot('taken')")
        own = {"data_directory": cluster.datadir, "logging_collector": "on", "wal_level": "logical"}
        cluster.configure({**cluster.ties, **own, "wal_keep_size": "200MB"})
        cluster.start()
        bbpipe("backup", cluster.dsn, home / "backup", QUICK)
        yield cluster


def kept_ties(server, tied):
    return {name for name, value in tied.ties.items() if server.value(f"SHOW {name}") == value}


def assert_world_is_untouched(tied):
    world = tied.datadir.parent / "world"
    assert sorted(each.name for each in world.iterdir()) == ["logs", "pid"]
    assert (world / "pid").read_text().strip() == str(tied.pid)


@pytest.mark.parametrize("way", ["clone", "sql", "local", "restore", "delta"])
def test_separate_copy_has_no_tie(way, postgres, tied, new_cluster, workdir):
    copy, backup = workdir / "copy", tied.datadir.parent / "backup"
    command = {
        "clone": ["clone", tied.dsn, copy, QUICK],
        "sql": ["clone", tied.dsn, copy, QUICK, "--connections=2"],
        "local": ["clone", tied.dsn, copy, QUICK, "--set=source.type=local"],
        "restore": ["restore", backup, copy, QUICK],
        "delta": ["restore", backup, copy, "--delta"],
    }[way]
    if way == "delta":
        bbpipe("restore", backup, copy, "--no-archive", QUICK)
    result = bbpipe(*command, "--no-archive", "-v")
    assert [name for name in tied.ties if name not in result.stderr] == []
    assert "warning" not in result.stderr
    assert "s3cret" not in result.stderr
    verifybackup(postgres, copy)
    server = new_cluster.adopt(copy)
    assert server.value("SHOW data_directory") == str(copy)
    assert kept_ties(server, tied) == set()
    server.sql("INSERT INTO t VALUES (101)")
    assert server.value("SELECT count(*) FROM t") == 101
    server.stop()
    assert_world_is_untouched(tied)


def test_standby_keeps_only_what_it_needs_to_take_over(tied, new_cluster, workdir):
    bbpipe("clone", tied.dsn, workdir / "copy", "--standby", QUICK)
    server = new_cluster.adopt(workdir / "copy")
    duties = {"archive_command", "hot_standby_feedback", "synchronous_standby_names", "synchronized_standby_slots"}
    assert kept_ties(server, tied) == {"restore_command"} | duties & tied.ties.keys()
    assert server.value("SHOW archive_mode") == "on"
    assert server.value("SHOW max_logical_replication_workers") == "4"
    server.promote()
    server.stop()
    assert_world_is_untouched(tied)


def test_standby_does_not_pass_for_the_one_whose_conninfo_it_inherits(tied, new_cluster, workdir):
    bbpipe("restore", tied.datadir.parent / "backup", workdir / "copy", "--standby", QUICK)
    new_cluster.adopt(workdir / "copy")
    streaming = "SELECT application_name, sync_state FROM pg_stat_replication WHERE state = 'streaming'"
    wait_until(lambda: tied.sql(streaming), "the standby to stream")
    assert tied.sql(streaming) == [("bbpipe_copy", "async")]
    assert tied.sql("SELECT FROM pg_replication_slots WHERE active") == []


def test_replacement_keeps_its_ties_but_not_the_sources_directory(postgres, tied, workdir):
    bbpipe("restore", tied.datadir.parent / "backup", workdir / "copy", "--replace", QUICK)
    verifybackup(postgres, workdir / "copy")
    assert settings_in(workdir / "copy")["archive_cleanup_command"] == ""
    (workdir / "copy/recovery.signal").unlink()
    settings = settings_in(workdir / "copy")
    assert {name: settings[name] for name in tied.ties} == tied.ties
    assert "data_directory" not in settings
    assert "max_logical_replication_workers" not in settings


def test_copy_that_is_kept_as_a_backup_gives_a_replacement_its_duties_back(tied, new_cluster, workdir):
    bbpipe("clone", tied.dsn, workdir / "kept", "--no-archive", QUICK)
    bbpipe("restore", workdir / "kept", workdir / "heir", "--replace", QUICK)
    settings = settings_in(workdir / "heir")
    assert (settings["archive_mode"], settings["archive_command"]) == ("always", tied.ties["archive_command"])
    assert "max_logical_replication_workers" not in settings

    bbpipe("backup", new_cluster.adopt(workdir / "kept").dsn, workdir / "of staging", QUICK)
    bbpipe("restore", workdir / "of staging", workdir / "staging", "--replace", QUICK)
    server = new_cluster.adopt(workdir / "staging")
    assert kept_ties(server, tied) == set()
    assert server.value("SHOW max_logical_replication_workers") == "0"


def test_basebackup_changes_nothing(tied, workdir):
    bbpipe("-d", tied.dsn, "-D", workdir / "copy", "-cfast", "-N", program="bbpipe-basebackup")
    for name in ("postgresql.conf", "postgresql.auto.conf"):
        assert (workdir / "copy" / name).read_bytes() == (tied.datadir / name).read_bytes()


def test_configuration_that_comes_later_ties_nothing(tied, new_cluster, workdir):
    tied.run("pg_basebackup", "-D", workdir / "backup", "-cfast", "-N", "--no-manifest")
    lines = (workdir / "backup/postgresql.conf").read_text().splitlines(keepends=True)
    (workdir / "backup/postgresql.conf").unlink()
    bbpipe("restore", workdir / "backup", workdir / "copy", "--no-archive", "--accept=no-manifest", QUICK)
    (workdir / "copy/postgresql.conf").write_text("".join(line for line in lines if " = '/" not in line))
    assert kept_ties(new_cluster.adopt(workdir / "copy"), tied) == set()


def test_file_that_is_shared_with_the_source_is_overridden_and_not_edited(postgres, new_cluster, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    shared = f"data_directory = '{source.datadir}'\nexternal_pid_file = '{workdir}/pid'\n"
    (workdir / "shared.conf").write_text(shared)
    source.configure({"include": workdir / "shared.conf"})
    result = bbpipe("clone", source.dsn, workdir / "copy", "--set=source.outside_config=false", QUICK)
    assert "shared.conf" in result.stderr
    verifybackup(postgres, workdir / "copy")
    assert new_cluster.adopt(workdir / "copy").value("SHOW data_directory") == str(workdir / "copy")
    assert not (workdir / "pid").exists()
    assert (workdir / "shared.conf").read_text() == shared


def test_only_a_copy_that_replaces_a_subscriber_runs_its_subscriptions(new_cluster, workdir):
    publisher = new_cluster(settings={"wal_level": "logical"}, initdb_args=SMALL_SEGMENTS, fresh=True)
    publisher.sql("CREATE TABLE marks (number int); CREATE PUBLICATION everything FOR ALL TABLES")
    production = new_cluster(initdb_args=SMALL_SEGMENTS)
    production.sql("CREATE TABLE marks (number int)")
    production.sql(f"CREATE SUBSCRIPTION s CONNECTION '{publisher.dsn}' PUBLICATION everything WITH (copy_data = off)")
    assert "runs no subscriptions" in bbpipe("clone", production.dsn, workdir / "staging", QUICK).stderr
    production.stop()
    staging = new_cluster.adopt(workdir / "staging")
    mark(publisher, 1)
    assert staging.sql("SELECT FROM pg_stat_activity WHERE backend_type LIKE 'logical replication%'") == []
    production.start()
    wait_until(lambda: marks_in(production) == [1], "production to get the row")
    assert marks_in(staging) == []

    bbpipe("clone", production.dsn, workdir / "heir", "--replace", QUICK)
    production.stop()
    mark(publisher, 2)
    heir = new_cluster.adopt(workdir / "heir")
    wait_until(lambda: marks_in(heir) == [1, 2], "the replacement to get the row")


def test_clone_that_replaces_its_source_gets_what_that_archived_and_archives_on(postgres, new_cluster, workdir):
    source = marking_server(new_cluster, workdir / "place")
    bbpipe("clone", source.dsn, workdir / "copy", "--replace", QUICK)
    mark(source, 1)
    archive_now(source)
    source.stop("immediate")
    with recovered(postgres, workdir / "copy", settings={"fsync": "off"}) as copy:
        assert marks_in(copy) == [1]
        assert archive_now(copy).startswith("00000002")


@pytest.mark.slow
@pytest.mark.parametrize("source_is", ["running", "gone"])
def test_absolute_paths_into_the_data_directory_become_the_copys_own(source_is, postgres, new_cluster, workdir):
    """Patroni names hba_file and ident_file so."""
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    home = source.datadir
    source.enable_tls()
    source.sql("CREATE TABLE t AS SELECT 1")
    (home / "pg_ident.conf").rename(home / "users.map")
    (home / "conf.d").mkdir()
    (home / "conf.d/site.conf").write_text(f"include '{home}/one.conf'\ninclude '{home}/two.conf'")
    (home / "one.conf").write_text("work_mem = 5MB")
    (home / "two.conf").write_text("temp_buffers = 9MB")
    paths = {
        "hba_file": "pg_hba.conf",
        "ident_file": "users.map",
        "ssl_key_file": "server.key",
        "include_dir": "conf.d",
    }
    source.configure({name: home / path for name, path in paths.items()})
    give_to_server(home)
    digest = source.start().digest()
    assert "warning" not in bbpipe("backup", source.dsn, workdir / "backup").stderr
    if source_is == "gone":
        source.stop()
        shutil.rmtree(home)
    copy = workdir / "copy"
    assert "warning" not in bbpipe("restore", workdir / "backup", copy).stderr
    assert [name for name, value in settings_in(copy).items() if str(home) in value] == []
    assert_restores(postgres, copy, digest)
    server = new_cluster.adopt(copy)
    shown = [server.value(f"SHOW {name}") for name in ("hba_file", "ident_file", "work_mem", "temp_buffers")]
    assert shown == [f"{copy}/pg_hba.conf", f"{copy}/users.map", "5MB", "9MB"]


@pytest.mark.slow
def test_folder_for_tablespaces_may_not_be_a_servers_tablespace(postgres, new_cluster, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    source.add_tablespace("space", workdir / "space")
    [files] = (workdir / "space").iterdir()
    (workdir / "link").symlink_to(workdir / "space")
    for folder in (workdir / "space", workdir / "link", files, files / "new"):
        result = bbpipe("clone", source.dsn, workdir / "copy", f"--tablespace-dir={folder}", check=False)
        assert result.returncode == 2
        assert "is in another cluster's tablespace" in result.stderr
    assert list((workdir / "space").rglob("*")) == [files]
    bbpipe("clone", source.dsn, workdir / "copy", f"--tablespace-dir={workdir}/own", QUICK)
    assert_restores(postgres, workdir / "copy", source)
