"""A fetch says "absent" only where the WAL ends. Any other trouble stops a recovery, and lets a standby go on."""

import os
import shutil

import pytest

from harness.account import as_server_account, give_to_server
from harness.archiving import STOP_RECOVERY, bbpipe_wal, stored_path
from harness.unreliable import unreliable

ABSENT = 1


@pytest.fixture
def names(backlog, workdir):
    return backlog.drain(workdir / "place")


@pytest.fixture
def fetch(backlog, names, workdir):
    """For a restored directory, whose pg_wal is empty."""
    home = workdir / "restored"
    (home / "pg_wal").mkdir(parents=True)
    shutil.copytree(backlog.path / "global", home / "global")

    def fetch(name, *options, place=workdir / "place", **how):
        fetch.path.unlink(missing_ok=True)
        result = bbpipe_wal("fetch", place, name, "pg_wal/RECOVERYXLOG", *options, cwd=home, **how)
        assert fetch.path.exists() == (result.returncode == 0)
        return result

    fetch.home, fetch.path = home, home / "pg_wal/RECOVERYXLOG"
    return fetch


def following(name):
    return f"{int(name, 16) + 1:024X}"


def assert_is_trouble(fetch, cause, name, *options, **how):
    result = fetch(name, *options, **how)
    assert (result.returncode, cause in result.stderr) == (STOP_RECOVERY, True), result.stderr
    (fetch.home / "standby.signal").touch()
    result = fetch(name, *options, **how)
    assert (result.returncode, cause in result.stderr) == (ABSENT, True), result.stderr
    assert fetch(name, *options, "--strict", **how).returncode == STOP_RECOVERY
    (fetch.home / "standby.signal").unlink()


def test_end_of_the_wal_is_absent_until_it_is_there(fetch, names, backlog, workdir):
    stored = stored_path(workdir / "place", names[-1])
    stored.rename(workdir / "aside")
    assert [fetch(name).returncode for name in names[:-1]] == [0] * (len(names) - 1)
    for name in (names[-1], "00000002.history", f"00000002{names[-1][8:]}"):
        result = fetch(name)
        assert (result.returncode, result.stderr) == (ABSENT, "")
    (workdir / "aside").rename(stored)
    assert fetch(names[-1]).returncode == 0
    assert fetch.path.read_bytes() == backlog.file(names[-1]).read_bytes()
    assert os.listdir(fetch.home / "pg_wal") == ["RECOVERYXLOG"]


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "swapped"])
def test_damage_is_trouble_even_when_it_was_read_ahead(damage, fetch, names, workdir):
    path = stored_path(workdir / "place", names[1])
    data = path.read_bytes()
    other = stored_path(workdir / "place", names[2]).read_bytes()
    flipped = data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]
    path.write_bytes({"flipped": flipped, "cut": data[:-1], "empty": b"", "swapped": other}[damage])
    assert fetch(names[0]).returncode == 0
    assert_is_trouble(fetch, f"{path} is damaged", names[1])


def test_own_mistakes_are_trouble(fetch, names, workdir):
    (workdir / "bad.toml").write_text("[archive")
    assert_is_trouble(fetch, "not valid TOML", names[0], "--config", workdir / "bad.toml")
    assert_is_trouble(fetch, "unrecognized arguments", names[0], "--no-such-option")
    assert_is_trouble(fetch, "holds no WAL of this cluster", names[0], place=workdir / "mistyped")
    assert_is_trouble(fetch, "holds no WAL of this cluster", "00000002.history", place=workdir)
    assert_is_trouble(fetch, "not the name of a WAL file", "../../x")
    assert bbpipe_wal("fecth", workdir / "place", names[0], "x", cwd=fetch.home).returncode == STOP_RECOVERY
    (workdir / "broken/msgspec").mkdir(parents=True)
    (workdir / "broken/msgspec/__init__.py").write_text("raise ImportError('it is broken')")
    assert_is_trouble(fetch, "it is broken", names[0], env={"PYTHONPATH": workdir / "broken"})
    assert fetch(names[0], env={"PYTHONHOME": workdir}).returncode == STOP_RECOVERY
    (fetch.home / "standby.signal").touch()
    assert fetch(names[0], "--set=archive.strict=true", place=workdir).returncode == STOP_RECOVERY


@pytest.mark.root
def test_folder_that_may_not_be_read_is_trouble(fetch, names, workdir):
    give_to_server(fetch.home)
    stored_path(workdir / "place", names[0]).parent.chmod(0)
    assert_is_trouble(fetch, "Permission denied", following(names[-1]), wrapper=as_server_account())


@pytest.mark.slow
def test_store_is_retried_and_its_failure_is_trouble(fetch, twins, s3, workdir):
    place, faults = s3.place(), []
    names = twins[0].copy_to(workdir / "again").drain(place, env=s3.env)
    with unreliable(s3, lambda method, path: faults.pop() if faults else None) as flaky:
        faults += ["cut", "500", "reset"]
        assert fetch(names[-1], place=place, env=flaky.env).returncode == 0
        for fault, cause in (("503", "SlowDown"), ("403", "AccessDenied"), ("archived", "storage class")):
            faults[:] = [fault] * 1000
            result = fetch(names[0], "--set=s3.retry_seconds=0.3", place=place, env=flaky.env)
            assert (result.returncode, cause in result.stderr) == (STOP_RECOVERY, True), result.stderr
    assert fetch(names[0], place=place, env=s3.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}).returncode == STOP_RECOVERY
    assert fetch(names[0], place="s3://no-such-bucket/place", env=s3.env).returncode == STOP_RECOVERY


def test_gap_is_trouble_unless_there_is_a_target_or_pg_wal_has_the_segment(fetch, names, backlog, workdir):
    name, own = names[-7], fetch.home / "pg_wal" / names[-7]
    stored_path(workdir / "place", name).unlink()
    own.write_bytes(backlog.file(name).read_bytes()[:500_000].ljust(1 << 20, b"\0"))
    result = fetch(name)
    assert (result.returncode, f"lacks {name}" in result.stderr) == (STOP_RECOVERY, True)
    shutil.copy(backlog.file(name), own)
    assert fetch(name).returncode == ABSENT
    own.unlink()
    (workdir / "debian.conf").write_text("Recovery_Target_Name = 'point'")
    for file, text in (
        ("postgresql.auto.conf", "recovery_target_lsn = '1/0'"),
        ("postmaster.opts", '/bin/postgres "-c" "recovery_target_xid=77"'),
        ("postmaster.opts", f'/bin/postgres "-c" "config_file={workdir}/debian.conf"'),
    ):
        (fetch.home / file).write_text(text)
        assert fetch(name).returncode == ABSENT
        (fetch.home / file).unlink()
    (fetch.home / "standby.signal").touch()
    result = fetch(name)
    assert (result.returncode, f"lacks {name}" in result.stderr) == (ABSENT, True)


def test_gap_before_a_failover_is_trouble(fetch, names, backlog, workdir):
    last_megabyte = int(names[-1][16:], 16)
    backlog.file("00000002.history").write_text(f"1\t0/{last_megabyte + 2:X}00100\tno reason\n")
    assert backlog.push(workdir / "place", "00000002.history").returncode == 0
    assert fetch(following(names[-1])).returncode == STOP_RECOVERY
    assert fetch("00000002.history").returncode == 0
    backlog.file("00000002.history").write_text("1\t0/100\tanother promotion\n")
    assert backlog.push(workdir / "place", "00000002.history").returncode == 3


def test_unfinished_segment_is_served_padded_but_not_to_a_standby_that_will_ask_again(fetch, names, backlog, workdir):
    name, whole = names[-7], backlog.file(names[-7]).read_bytes()
    for later in names[-7:]:
        stored_path(workdir / "place", later).unlink()
    for length in (300_000, 600_000):
        backlog.file(f"{name}.partial").write_bytes(whole[:length].ljust(1 << 20, b"\xa5"))
        assert backlog.push(workdir / "place", f"{name}.partial").returncode == 0
    assert fetch(name).returncode == 0
    served = fetch.path.read_bytes()
    assert (len(served), served[:599_000], served[600_000:].strip(b"\0")) == (1 << 20, whole[:599_000], b"")
    (fetch.home / "standby.signal").touch()
    assert fetch(name).returncode == ABSENT
    (fetch.home / "standby.signal").unlink()
    # The lost server's own copy has more.
    (fetch.home / "pg_wal" / name).write_bytes(whole[:700_000].ljust(1 << 20, b"\0"))
    assert fetch(name).returncode == ABSENT
    assert backlog.push(workdir / "place", name).returncode == 0
    assert [each.name for each in stored_path(workdir / "place", name).parent.glob(f"{name}*")] == [name]
