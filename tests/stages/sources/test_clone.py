"""A clone counts when pg_verifybackup accepts it, a server starts on it, and its rows match."""

import os
import pwd

import pytest

from harness.account import as_server_account, give_to_server
from harness.checkout import CHECKOUT
from harness.command import bbpipe
from harness.proof import amcheck, assert_restores, verifybackup
from harness.relay import Message, Relay
from harness.trees import listing

CONFIGS = CHECKOUT / "configs"


@pytest.mark.slow
def test_example_config_makes_a_standby_under_load(postgres, new_cluster, workdir):
    source = new_cluster()
    source.pgbench_init(3)
    aim = [f"--set=source.dsn={source.dsn}", f"--set=target.path={workdir}/copy"]
    with source.pgbench_load():
        report = bbpipe("run", "--config", CONFIGS / "clone.toml", *aim, "--json").report
    assert (report["io_engine"], report["direct_io"], report["transport"]) == ("io_uring", True, "tcp")
    assert report["verified_files"] > 900
    assert report["received_bytes"] > report["bytes"] > 45 << 20
    assert {stage["name"] for stage in report["stages"]} >= {"receive", "parse", "write", "wal"}
    assert report["warnings"] == []
    for _ in range(3):
        source.sql("UPDATE pgbench_branches SET bbalance = 1; SELECT pg_switch_wal()")
        source.sql("CHECKPOINT")
    verifybackup(postgres, workdir / "copy")
    standby = new_cluster.adopt(workdir / "copy")
    standby.wait_for_catchup(source)
    assert source.sql("SELECT slot_name, active FROM pg_replication_slots") == [("replica1", True)]
    assert standby.digest() == source.digest()
    standby.promote()
    if postgres.major >= 14:
        amcheck(standby)


def test_tree_and_modes_are_those_of_pg_basebackup(new_cluster, workdir):
    source = new_cluster(initdb_args=["--allow-group-access"])
    bbpipe("clone", source.socket_dsn, workdir / "ours")
    source.run("pg_basebackup", "-D", workdir / "theirs", "-cfast", "--no-sync")
    ours, theirs = (
        {path: mode for path, mode in listing(workdir / name).items() if "0000000" not in path}
        for name in ("ours", "theirs")
    )
    assert ours == theirs
    assert (ours["base"], ours["PG_VERSION"]) == ("drwxr-x---", "-rw-r-----")
    assert (workdir / "ours").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("algorithm", ["none", "sha224", "SHA256", "sha384", "sha512"])
def test_every_checksum_algorithm_is_verified(algorithm, postgres, primary, workdir):
    setting = f"--set=source.manifest_checksums={algorithm}"
    assert bbpipe("clone", primary.dsn, workdir / "copy", setting, "--json").report["verified_files"] > 900
    assert (algorithm.upper() in (workdir / "copy/backup_manifest").read_text()) == (algorithm != "none")
    verifybackup(postgres, workdir / "copy")


def test_tablespaces_go_where_they_are_mapped(postgres, new_cluster, workdir):
    source = new_cluster()
    oid = source.add_tablespace("space", workdir / "old space")
    source.sql("CREATE TABLE t TABLESPACE space AS SELECT generate_series(1, 100000)")
    refused = bbpipe("clone", source.dsn, workdir / "copy", check=False)
    assert (refused.returncode, (workdir / "copy").exists()) == (1, False)
    assert "with --tablespace" in refused.stderr

    mappings = [f"-T{workdir}/old space/={workdir}/new/space", f"-T/nowhere={workdir}/unused"]
    result = bbpipe("clone", source.dsn, workdir / "copy", *mappings, f"--wal-dir={workdir}/wal")
    assert "no tablespace at /nowhere" in result.stderr
    assert (workdir / f"copy/pg_tblspc/{oid}").readlink() == workdir / "new/space"
    assert (workdir / "copy/pg_wal").readlink() == workdir / "wal"
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.pg(15)
def test_tablespace_inside_the_data_directory(postgres, new_cluster, workdir):
    source = new_cluster(settings={"allow_in_place_tablespaces": "on"})
    source.sql("CREATE TABLESPACE space LOCATION ''")
    source.sql("CREATE TABLE t TABLESPACE space AS SELECT 1")
    bbpipe("clone", source.dsn, workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.slow
def test_standby_as_the_source(postgres, new_cluster, workdir):
    source = new_cluster()
    source.pgbench_init(1)
    standby = source.make_standby()
    standby.sql("ALTER SYSTEM SET primary_slot_name = 'belongs_to_the_first_standby'")
    standby.wait_for_catchup(source)
    result = bbpipe("clone", standby.dsn, workdir / "copy", "--standby")
    assert "no replication slot" in result.stderr
    source.sql("UPDATE pgbench_branches SET bbalance = 7; SELECT pg_switch_wal()")
    standby.wait_for_catchup(source)
    assert_restores(postgres, workdir / "copy", standby)


@pytest.mark.parametrize("writers", [1, 3])
def test_files_of_awkward_sizes_and_names(writers, postgres, new_cluster, workdir):
    source = new_cluster()
    edges = (0, 4096, 32768, 131072, 262144, 3 * 131072)
    contents = {
        f"size{edge + step}": os.urandom(edge + step) for edge in edges for step in (-1, 0, 1) if edge + step >= 0
    }
    contents |= {os.fsdecode(name): b"odd" for name in (b"caf\xe9", b'q"uote\\', b"new\nline", b"<b>\x1b[2J")}
    for name, content in contents.items():
        (source.datadir / name).write_bytes(content)
    give_to_server(source.datadir)
    copy = workdir / os.fsdecode(b"copy \xff")
    bbpipe("clone", source.dsn, copy, "--set=io.write_size=128KiB", f"--set=io.writers={writers}", "--json")
    assert {name: (copy / name).read_bytes() for name in contents} == contents
    assert_restores(postgres, copy, source)


def test_messages_of_another_size(postgres, primary, workdir):
    prefix = b"d" if postgres.major >= 15 else b""

    def cut_up(message):
        if message.kind != b"d" or not message.body.startswith(prefix):
            return message
        data = message.body.removeprefix(prefix)
        return b"".join(
            bytes(Message(b"d", prefix + data[start : start + 5001])) for start in range(0, len(data), 5001)
        )

    with Relay(primary.port, only="BASE_BACKUP", rewrite_message=cut_up) as relay:
        bbpipe("clone", relay.dsn, workdir / "copy")
    assert_restores(postgres, workdir / "copy", primary)


def test_label_stays_text(primary, workdir):
    label = "it's') \\ \"quoted\"\nSTART TIMELINE: 9"
    bbpipe("clone", primary.dsn, workdir / "copy", f"--set=source.label={label}")
    assert f"LABEL: {label}\n" in (workdir / "copy/backup_label").read_text()


def test_password_reaches_the_standby_and_no_output(postgres, new_cluster, workdir):
    source, password = new_cluster(), "s3cret 'q' \\ #é"
    source.sql(
        "SET password_encryption = 'scram-sha-256'; CREATE ROLE r LOGIN REPLICATION PASSWORD 's3cret ''q'' \\ #é'"
    )
    source.set_hba("host replication r 127.0.0.1/32 scram-sha-256")
    dsn = f"{source.dsn} user=r"
    result = bbpipe("clone", dsn, workdir / "copy", "--standby", "-v", "--json", env={"PGPASSWORD": password})
    refused = bbpipe("clone", f"{dsn} password=s3cret wrong", workdir / "other", "--json", check=False)
    assert refused.returncode == 2
    assert "s3cret" not in result.stdout + result.stderr + refused.stdout + refused.stderr
    source.sql("CREATE TABLE later AS SELECT 1")
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.root
def test_root_gives_the_files_to_the_owner(primary, workdir):
    bbpipe("clone", primary.dsn, workdir / "copy", "--owner=nobody", f"--wal-dir={workdir}/wal")
    owners = {(workdir / path).lstat().st_uid for path in listing(workdir)}
    assert owners == {pwd.getpwnam("nobody").pw_uid}
    (workdir / "roots").mkdir()
    assert "belong to root" in bbpipe("clone", primary.dsn, workdir / "roots/copy", "--dry-run").stderr


def test_ordinary_user_with_a_strict_umask_and_an_open_directory(postgres, primary, workdir):
    (workdir / "copy").mkdir(0o755)
    give_to_server(workdir)
    bbpipe(
        "clone", primary.dsn, workdir / "copy", wrapper=[*as_server_account(), "sh", "-c", 'umask 777; exec "$@"', "-"]
    )
    assert_restores(postgres, workdir / "copy", primary)


def test_blackhole_verifies_and_keeps_nothing(primary, workdir):
    config = CONFIGS / "network-test.toml"
    report = bbpipe("run", "-c", config, f"--set=source.dsn={primary.dsn}", "--json", cwd=workdir).report
    assert (report["verified_files"] > 900, report["io_engine"], listing(workdir)) == (True, None, {})


@pytest.mark.pg(15)
@pytest.mark.parametrize("name", [b"blackhole", b"server-blackhole"])
def test_server_blackhole_under_either_name(name, primary):
    class Renaming(Relay):
        def answer(self, link):
            query = link.query.replace(b"'blackhole'", b"'gone'") if name != b"blackhole" else link.query
            link.server.sendall(bytes(Message(b"Q", query.replace(b"'" + name, b"'blackhole") + b"\0")))
            return True

    with Renaming(primary.port) as relay:
        settings = [f"--set=source.dsn={relay.dsn}", "--set=target.type=server-blackhole", "--set=source.mptcp=off"]
        report = bbpipe("run", "-c", CONFIGS / "network-test.toml", *settings, "--json").report
    assert report["bytes"] > 30 << 20 > 100 * report["received_bytes"]


@pytest.mark.parametrize(("rate", "sent"), [("200MB/s", "MAX_RATE 195312"), ("2GB/s", None)])
def test_rate_limit_goes_to_the_server_if_it_can(rate, sent, primary, workdir):
    with Relay(primary.port) as relay:
        bbpipe("clone", relay.dsn, workdir / "copy", f"--set=source.max_rate={rate}")
    [command] = [query for query in relay.queries if query.startswith("BASE_BACKUP")]
    assert sent in command if sent else "MAX_RATE" not in command


def test_relative_link_to_a_tablespace_is_refused(new_cluster, workdir):
    source = new_cluster()
    oid = source.add_tablespace("space", workdir / "space")
    (link := source.datadir / f"pg_tblspc/{oid}").unlink()
    link.symlink_to(os.path.relpath(workdir / "space", link.parent))
    result = bbpipe("backup", source.dsn, workdir / "backup", check=False)
    assert (result.returncode, "is relative" in result.stderr, (workdir / "backup").exists()) == (1, True, False)
