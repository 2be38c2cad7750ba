"""Behind a proxy that answers in the store's place, no command takes its word."""

import shutil

import pytest

from harness.archiving import STOP_RECOVERY, bbpipe_wal
from harness.command import bbpipe
from harness.unreliable import unreliable


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "section"), [("s3", "s3"), ("az", "azure")])
def test_nothing_is_acknowledged_or_called_absent_on_a_proxys_word(scheme, section, backlog, workdir, request):
    store, fault = request.getfixturevalue(scheme), None
    place, names, at_once = store.place(), backlog.hold_back(), f"--set={section}.retry_seconds=0"
    restored = workdir / "restored"
    (restored / "pg_wal").mkdir(parents=True)
    shutil.copytree(backlog.path / "global", restored / "global")

    with unreliable(store, lambda method, path: fault) as proxy:

        def fetch(name):
            return bbpipe_wal("fetch", place, name, "pg_wal/RECOVERYXLOG", at_once, cwd=restored, env=proxy.env)

        assert backlog.push(place, names[0], at_once, env=proxy.env).returncode == 0
        for fault in ("200 empty", "200 xml", "proxy 404"):
            pushed = backlog.push(place, names[1], at_once, env=proxy.env)
            assert pushed.returncode == 1, fault
            assert "is not the store's" in pushed.stderr, fault
            assert fetch(names[0]).returncode == STOP_RECOVERY, fault
        fault = None
        assert backlog.push(place, names[1], at_once, env=proxy.env).returncode == 0
        for name in names[:2]:
            assert fetch(name).returncode == 0
            assert (restored / "pg_wal/RECOVERYXLOG").read_bytes() == backlog.file(name).read_bytes()


def test_status_expire_and_backup_do_not_take_a_proxys_xml_for_an_empty_place(s3, primary):
    place = s3.place()
    with unreliable(s3, lambda method, path: "200 xml") as proxy:
        for command in (["status", place], ["expire", place, "--keep=1"], ["backup", primary.dsn, place]):
            result = bbpipe(*command, "--set=s3.retry_seconds=0", env=proxy.env, check=False)
            assert result.returncode != 0, command
            assert "is not the store's" in result.stdout + result.stderr, command
