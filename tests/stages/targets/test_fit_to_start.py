"""A copy that would not start, or would do harm as it is, is mended, refused or warned of."""

import shutil
import subprocess
import tarfile
from contextlib import contextmanager

import pytest

from bbpipe.pgformats.backup_reply import ReplyDecoder
from bbpipe.pgformats.backup_warnings import damaged_page, may_be_about_pages, skipped_path
from bbpipe.pgformats.wire import ServerReport
from bbpipe.server.channels import LibpqChannel, PlainChannel
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint, parse_dsn
from harness.account import give_to_server, make_server_dir, scratch_dir
from harness.breaks import break_once_kept, held, kept_paths
from harness.cluster import Cluster
from harness.command import bbpipe
from harness.proof import assert_restores, verifybackup
from harness.relay import Message, Relay
from harness.waiting import wait_until

QUICK = "--set=io.sync=off"
SOURCES = ["--set=source.type=replication", "--set=source.type=local"]
SMALL_WAL = ["--wal-segsize=1"]
TARGETS = "SELECT name, setting FROM pg_settings WHERE name LIKE 'recovery_target%' AND setting <> boot_val"


@pytest.fixture(scope="module")
def spaced(postgres):
    """A server with a table in a tablespace, and an empty tablespace. Leave it as you found it."""
    with scratch_dir() as home, Cluster.create(postgres, home / "data", {"autovacuum": "off"}, SMALL_WAL) as cluster:
        cluster.add_tablespace("space", home / "spaces/used")
        cluster.add_tablespace("unused", home / "spaces/unused")
        cluster.sql("CREATE TABLE t TABLESPACE space AS SELECT 1")
        cluster.sql("CHECKPOINT")
        yield cluster


def moves(old, new):
    return [f"-T{old}/spaces/{name}={new}/spaces/{name}" for name in ("used", "unused")]


@contextmanager
def linked(path, elsewhere):
    """The server goes on working through the link."""
    path.rename(elsewhere)
    path.symlink_to(elsewhere)
    try:
        yield
    finally:
        path.unlink()
        elsewhere.rename(path)


def append(path, text):
    with path.open("a", newline="") as file:
        file.write(text)


def damage_page(cluster, path):
    cluster.stop()
    with (cluster.datadir / path).open("r+b") as file:
        file.seek(4000)
        file.write(b"rubbish")
    cluster.start()


def said(result):
    return "\n".join(warning["message"] for warning in result.report["warnings"])


def await_promotion(cluster):
    wait_until(lambda: not cluster.value("SELECT pg_is_in_recovery()"), "recovery to end")


@pytest.mark.parametrize("source_type", SOURCES)
@pytest.mark.parametrize("name", ["base/1", "base/1/1259", "pg_xact", "global", "in a tablespace"])
def test_link_to_real_data_fails_the_copy(name, source_type, spaced, workdir):
    path = spaced.datadir / (spaced.path_of("t") if name == "in a tablespace" else name)
    with linked(path, workdir / "other disk"):
        result = bbpipe("backup", spaced.dsn, workdir / "backup", source_type, QUICK, check=False)
    assert (result.returncode, f'{path.name}" on the source is a link' in result.stderr) == (1, True), result.stderr
    assert not (workdir / "backup").exists()


def test_linked_control_file_is_refused_or_followed(postgres, spaced, workdir):
    with linked(spaced.datadir / "global/pg_control", workdir / "control"):
        refused = bbpipe("backup", spaced.dsn, workdir / "backup", QUICK, check=False)
        bbpipe("clone", spaced.dsn, workdir / "copy", SOURCES[1], QUICK, *moves(spaced.datadir.parent, workdir))
    assert (refused.returncode, "if that is a link" in refused.stderr) == (1, True), refused.stderr
    assert_restores(postgres, workdir / "copy", spaced)


def test_skipped_link_is_noticed_in_another_language(spaced, workdir):
    def translate(message):
        english, french = b'skipping special file "./base/1"', "ignore le fichier spécial « ./base/1 »".encode()
        return Message(b"N", message.body.replace(english, french)) if message.kind == b"N" else message

    with (
        linked(spaced.datadir / "base/1", workdir / "other disk"),
        Relay(spaced.port, only="BASE_BACKUP", rewrite_message=translate) as relay,
    ):
        result = bbpipe("backup", relay.dsn, workdir / "backup", "--set=source.estimate_size=false", check=False)
    assert (result.returncode, "spécial" in result.stderr, '"base/1" on the source' in result.stderr) == (1, True, True)


def test_stock_backup_that_skipped_the_commit_log_is_not_restored(targeted, workdir):
    with linked(targeted.datadir / "pg_xact", workdir / "other disk"):
        targeted.run("pg_basebackup", "-D", workdir / "backup", "-Ft", "-Xfetch", "-cfast", "-N")
    for backup in (workdir / "backup", workdir / "backup/base.tar"):
        result = bbpipe("restore", backup, workdir / "copy", QUICK, "--accept=no-manifest", check=False)
        assert (result.returncode, 'nothing in "pg_xact"' in result.stderr) == (3, True), result.stderr
        assert not (workdir / "copy").exists()
        result = bbpipe("verify", backup, check=False)
        assert (result.returncode, 'nothing in "pg_xact"' in result.stderr) == (3, True), result.stderr


def test_folder_that_is_rarely_empty_is_made_only_if_that_is_accepted(targeted, workdir):
    with linked(targeted.datadir / "pg_multixact/members", workdir / "other disk"):
        targeted.run("pg_basebackup", "-D", workdir / "backup", "-cfast", "-N")
    restore = ["restore", workdir / "backup", workdir / "copy", QUICK, "--json"]
    refused = bbpipe(*restore, check=False)
    assert refused.returncode == 1
    assert refused.report["errors"][0]["code"] == "missing-files"
    assert not (workdir / "copy/global/pg_control").exists()
    assert "rarely empty" in said(bbpipe(*restore, "--accept=missing-files"))


@pytest.mark.parametrize("source_type", SOURCES)
def test_harmless_link_is_a_warning_and_linked_configuration_is_missing(source_type, new_cluster, workdir):
    source = new_cluster()
    for name in ("log", "root.crt", "base backup"):
        (source.datadir / name).symlink_to(workdir)
    with (
        linked(source.datadir / "pg_hba.conf", workdir / "hba"),
        linked(source.datadir / "postgresql.auto.conf", workdir / "auto"),
    ):
        result = bbpipe("clone", source.dsn, workdir / "copy", source_type, QUICK, "--json")
    assert "root.crt" in result.stderr
    assert 'the copy lacks "pg_hba.conf",' in said(result)
    assert '"postgresql.auto.conf" on the source is a link' in said(result)


@pytest.mark.parametrize("channel_type", [PlainChannel, LibpqChannel])
def test_servers_warnings_are_told_apart_without_their_words(channel_type, new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 1000)")
    table = source.path_of("t")
    damage_page(source, table)
    (source.datadir / "root.crt").symlink_to(workdir)
    reports = []
    with Connection(Endpoint(parse_dsn(source.dsn, {}), "off", 30), None) as connection:
        channel, decoder = channel_type(connection), ReplyDecoder(connection.major)
        channel.start("BASE_BACKUP (CHECKPOINT 'fast')" if connection.major >= 15 else "BASE_BACKUP FAST")
        buffer = memoryview(bytearray(1 << 20))
        while not any(report.is_error for report in reports):
            channel.wait()
            events = decoder.feed(buffer[: channel.read_into(buffer)])
            reports += [event for event in events if isinstance(event, ServerReport)]
        channel.socket.close()
    notices = [report for report in reports if not report.is_error]
    # From 19 on, the counts for the file and for the backup come even after a single failure.
    counts = [True, False] if source.postgres.major >= 19 else []
    assert [table in notice.message for notice in notices if may_be_about_pages(notice)] == [True, *counts]
    assert [path for path, _ in filter(None, map(damaged_page, notices))] == [table.encode()]
    assert set(filter(None, map(skipped_path, notices))) == {b"root.crt"}


@pytest.mark.pg(17)
def test_only_a_page_warning_stops_files_from_being_kept(new_cluster, workdir):
    source = new_cluster(settings={"autovacuum": "off"})
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 1000)")
    table = source.path_of("t")
    (source.datadir / "root.crt").symlink_to(workdir)
    assert "root.crt" in break_once_kept("clone", source, workdir / "sound", table)

    damage_page(source, table)
    with held("clone", source, workdir / "damaged") as run:
        wait_until(lambda: table in run.running.stderr, "the server's warning")
        # All has come but pg_control, and a file that is to be kept is in the journal within a fraction of this.
        with pytest.raises(TimeoutError):
            wait_until(lambda: table in kept_paths(workdir / "damaged"), "the damaged file to be kept", 1.5)
        run.interrupt()


def test_clone_of_a_server_restored_to_a_target_stays_a_standby(postgres, new_cluster, workdir):
    archive = make_server_dir(workdir / "archive")
    source = new_cluster(settings={"archive_mode": "on", "archive_command": f"cp %p {archive}/%f"})
    bbpipe("backup", source.dsn, workdir / "backup", QUICK)
    moment = source.value("SELECT clock_timestamp()::text")
    source.sql("CREATE TABLE too_late ()")
    segment = source.value("SELECT pg_walfile_name(pg_switch_wal())")
    wait_until(lambda: source.value("SELECT last_archived_wal >= %s FROM pg_stat_archiver", [segment]), "the archiver")
    recovery = {
        "restore_command": f"cp {archive}/%f %p",
        "recovery_target_time": moment,
        "recovery_target_action": "promote",
    }
    settings = [f"--set=target.recovery.{name}={value}" for name, value in recovery.items()]
    bbpipe("restore", workdir / "backup", workdir / "restored", *settings, "--no-archive", QUICK)
    restored = new_cluster.adopt(workdir / "restored")
    await_promotion(restored)
    restored.sql(f"ALTER SYSTEM SET recovery_target_time = '{moment}'")

    result = bbpipe("clone", restored.dsn, workdir / "clone", "--standby", QUICK, "--json")
    assert "does not inherit the source's recovery_target_time (in postgresql.auto.conf)" in said(result)
    verifybackup(postgres, workdir / "clone")
    clone = new_cluster.adopt(workdir / "clone")
    restored.sql("CREATE TABLE later ()")
    clone.wait_for_catchup(restored)
    assert (clone.value("SELECT pg_is_in_recovery()"), clone.sql(TARGETS)) == (True, [])


@pytest.fixture(scope="module")
def targeted(postgres):
    """A primary with recovery targets left in each kind of file."""
    with scratch_dir() as home, Cluster.create(postgres, home / "data", {}, SMALL_WAL, start=False) as cluster:
        (cluster.datadir / "conf.d").mkdir()
        (cluster.datadir / "conf.d/10.conf").write_bytes(b"Recovery_Target_XID 3\r\ninclude '../old.settings'\r\n")
        (cluster.datadir / "old.settings").write_text("recovery_target_timeline = '7'")
        append(cluster.datadir / "postgresql.conf", "include_dir 'conf.d'\nrecovery_target_inclusive = off\n")
        append(cluster.datadir / "postgresql.auto.conf", "recovery_target_action = 'shutdown' # by hand")
        give_to_server(cluster.datadir)
        yield cluster.start()


@pytest.mark.parametrize("route", ["clone", "local", "restore", "one tar", "tar", "local tar"])
@pytest.mark.sampled
def test_target_that_is_asked_for_replaces_the_inherited_ones(route, postgres, targeted, new_cluster, workdir):
    copy, backup = workdir / "copy", workdir / "backup"
    asked = ["--set=target.standby=true", "--set=target.recovery.recovery_target_name=mine", QUICK, "--json"]
    source_type = SOURCES[1] if route.startswith("local") else SOURCES[0]
    if route in ("clone", "local"):
        result = bbpipe("clone", targeted.dsn, copy, source_type, *asked)
    elif route in ("restore", "one tar"):
        bbpipe("backup", targeted.dsn, backup, "--set=wal.method=fetch", QUICK)
        named = [backup] if route == "restore" else ["--accept=no-manifest", backup / "base.tar"]
        result = bbpipe("restore", *named, copy, *asked)
    else:
        result = bbpipe("backup", targeted.dsn, backup, source_type, "--set=wal.method=fetch", *asked)
        bbpipe("verify", backup)
        copy.mkdir(0o700)
        subprocess.run(["tar", "-xf", backup / "base.tar", "-C", copy], check=True)
        if route == "local tar":
            subprocess.run(["tar", "-xf", backup / "pg_wal.tar", "-C", copy / "pg_wal"], check=True)
        give_to_server(copy)
    for name in ("xid (in conf.d/10.conf)", "timeline (in old.settings)", "inclusive", "action"):
        assert f"recovery_target_{name}" in said(result)
    verifybackup(postgres, copy, f"--manifest-path={backup if 'tar' in route else copy}/backup_manifest")
    assert new_cluster.adopt(copy).sql(TARGETS) == [("recovery_target_name", "mine")]


def test_mended_copy_is_a_sound_backup_and_is_not_mended_twice(targeted, workdir):
    assert "does not inherit" in bbpipe("clone", targeted.dsn, workdir / "first", QUICK).stderr
    assert "does not inherit" not in bbpipe("restore", workdir / "first", workdir / "second", QUICK).stderr
    first, second = ((workdir / name / "postgresql.auto.conf").read_text() for name in ("first", "second"))
    assert first == second


@pytest.mark.pg(17)
def test_resumed_clone_inherits_no_target(postgres, targeted, new_cluster, workdir):
    break_once_kept("clone", targeted, workdir, targeted.path_of("pg_attribute"), "--standby")
    result = bbpipe("clone", targeted.dsn, workdir, "--standby", "--json")
    assert (result.report["kept_files"] > 0, "does not inherit" in said(result)) == (True, True)
    verifybackup(postgres, workdir)
    assert new_cluster.adopt(workdir).sql(TARGETS) == []


@pytest.mark.pg(17)
def test_refreshed_standby_keeps_its_own_configuration(new_cluster, workdir):
    source = new_cluster()
    standby = source.make_standby(workdir / "standby")
    standby.restartpoint(source)
    standby.stop()
    auto_conf = standby.datadir / "postgresql.auto.conf"
    append(auto_conf, "recovery_target_name = 'its own'\narchive_mode = always\n")
    (standby.datadir / "pg_ident.conf").unlink()
    before = auto_conf.read_bytes()
    result = bbpipe("refresh", source.dsn, standby.datadir)
    assert (auto_conf.read_bytes(), "inherit" in result.stderr, "lacks" in result.stderr) == (before, False, False)
    bbpipe(
        "refresh",
        source.dsn,
        standby.datadir,
        "--set=target.standby=true",
        "--set=target.recovery.recovery_target_xid=999999",
    )
    assert auto_conf.read_bytes().startswith(before)
    assert standby.start().sql(TARGETS) == [("recovery_target_xid", "999999")]


@pytest.fixture(scope="module")
def debian(postgres):
    """A server with its configuration in a directory of its own."""
    with scratch_dir() as home, Cluster.create(postgres, home / "data", {}, SMALL_WAL, start=False) as made:
        made.configure({"data_directory": made.datadir})
        for name in ("postgresql.conf", "pg_hba.conf", "pg_ident.conf"):
            shutil.move(made.datadir / name, make_server_dir(home / "etc"))
        with Cluster.adopt(postgres, home / "etc") as cluster:
            yield cluster


ALL_MISSING = 'lacks "postgresql.conf", "pg_hba.conf", "pg_ident.conf"'


@pytest.mark.parametrize("source_type", SOURCES)
def test_configuration_outside_the_data_directory_is_named(source_type, debian, workdir):
    options = [source_type, "--set=source.outside_config=false", QUICK, "--json"]
    assert ALL_MISSING in said(bbpipe("clone", debian.dsn, workdir / "clone", *options))
    assert ALL_MISSING in said(bbpipe("backup", debian.dsn, workdir / "backup", *options))
    assert ALL_MISSING in said(bbpipe("restore", workdir / "backup", workdir / "copy", QUICK, "--json"))


@pytest.mark.pg(15)
def test_configuration_is_missed_in_an_archive_that_the_server_compresses(debian, workdir):
    result = bbpipe("backup", debian.dsn, workdir / "backup", "--set=source.compression=gzip:1", QUICK, "--json")
    assert ALL_MISSING in said(result)


def test_backup_that_holds_its_configuration_gets_no_warning(targeted, workdir):
    assert said(bbpipe("backup", targeted.dsn, workdir / "backup", "--json")) == ""


def test_one_archive_of_a_cluster_with_tablespaces_is_refused(spaced, workdir):
    bbpipe("backup", spaced.dsn, workdir / "backup", "--set=wal.method=fetch", QUICK)
    archive = workdir / "backup/base.tar"
    alone = shutil.copy(archive, workdir / "alone.tar")
    for path, evidence in ((archive, "lies beside it"), (alone, "tablespace_map")):
        for command in (["restore", path, workdir / "copy"], ["verify", path]):
            result = bbpipe(*command, check=False)
            assert (result.returncode, "has tablespaces" in result.stderr, evidence in result.stderr) == (2, True, True)
            assert not (workdir / "copy").exists()
    assert bbpipe("restore", alone, workdir / "copy", "--salvage", QUICK, check=False).returncode == 3
    assert ((workdir / "copy/PG_VERSION").exists(), (workdir / "copy/tablespace_map").exists()) == (True, False)


@pytest.fixture(scope="module")
def one_tar(targeted):
    content = bbpipe("backup", targeted.dsn, "-").stdout_bytes
    bbpipe("verify", "-", input=content)
    return content


@pytest.mark.parametrize(
    ("name", "kind", "code", "words"),
    [
        ("base/9", tarfile.SYMTYPE, 3, "not that of a tablespace"),
        ("pg_tblspc/9", tarfile.SYMTYPE, 2, "has tablespaces"),
        ("postgresql.auto.conf", tarfile.REGTYPE, 3, "twice"),
    ],
)
def test_verify_of_one_tar_fails_what_its_restore_would(name, kind, code, words, one_tar, workdir):
    (workdir / "one.tar").write_bytes(one_tar)
    with tarfile.open(workdir / "one.tar", "a", format=tarfile.USTAR_FORMAT) as archive:
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, str(workdir / "elsewhere") if kind == tarfile.SYMTYPE else ""
        archive.addfile(member)
    for command in (["restore", workdir / "one.tar", workdir / "copy", QUICK], ["verify", workdir / "one.tar"]):
        result = bbpipe(*command, check=False)
        assert (result.returncode, words in result.stderr) == (code, True), result.stderr


@pytest.mark.pg(17)
def test_lone_incremental_tar_does_not_verify(targeted, workdir):
    bbpipe("backup", targeted.dsn, workdir / "full", QUICK)
    content = bbpipe("backup", targeted.dsn, "-", f"--incremental-from={workdir}/full").stdout_bytes
    for command in (["restore", "-", workdir / "copy"], ["verify", "-"]):
        result = bbpipe(*command, input=content, check=False)
        assert (result.returncode, "incremental backup" in result.stderr) == (2, True)


def test_plain_backup_that_lost_its_empty_directories_is_mended(postgres, spaced, new_cluster, workdir):
    stored = workdir / "stored"
    make_server_dir(spaced.datadir / "conf.d")
    conf = (spaced.datadir / "postgresql.conf").read_bytes()
    append(spaced.datadir / "postgresql.conf", "include_dir = 'conf.d'\n")
    try:
        spaced.run("pg_basebackup", "-D", stored / "data", "-cfast", "-N", *moves(spaced.datadir.parent, stored))
    finally:
        (spaced.datadir / "postgresql.conf").write_bytes(conf)
        (spaced.datadir / "conf.d").rmdir()
    roots = [stored / "data", stored / "spaces/unused"]
    subprocess.run(["find", *roots, "-mindepth", "1", "-type", "d", "-empty", "-delete"], check=True)
    result = bbpipe("restore", stored / "data", workdir / "copy", *moves(stored, workdir), QUICK, "--json")
    assert [name for name in ("pg_notify", "pg_logical/mappings", "conf.d") if name not in said(result)] == []
    assert_restores(postgres, workdir / "copy", spaced)
    new_cluster.adopt(workdir / "copy").sql("CREATE TABLE u (a int) TABLESPACE unused")


@pytest.mark.slow
@pytest.mark.pg(17)
@pytest.mark.parametrize("kinds", [SOURCES, SOURCES[::-1]])
def test_chain_whose_backups_store_a_tablespace_in_different_ways(kinds, postgres, new_cluster, workdir):
    """Over replication an in-place tablespace is an archive of its own, and in a local backup it is not."""
    source = new_cluster(settings={"allow_in_place_tablespaces": "on"})
    source.sql("CREATE TABLESPACE space LOCATION ''")
    source.sql("CREATE TABLE t TABLESPACE space AS SELECT generate_series(1, 50000) AS id")
    for number, kind in enumerate(kinds):
        source.sql(f"DELETE FROM t WHERE id = {number}")
        bbpipe("backup", source.dsn, workdir / f"place/{number}", kind, "--incremental-from=latest")
    assert "warning" not in bbpipe("restore", workdir / "place", workdir / "copy").stderr
    assert_restores(postgres, workdir / "copy", source)


def test_tablespace_that_a_copying_tool_has_made_a_folder_is_warned_of(spaced, workdir):
    bbpipe("clone", spaced.dsn, workdir / "plain", QUICK, *moves(spaced.datadir.parent, workdir))
    shutil.copytree(workdir / "plain", workdir / "copied")
    result = bbpipe("restore", workdir / "copied", workdir / "copy")
    assert "a folder where a tablespace's link belongs" in result.stderr
