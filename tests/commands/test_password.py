"""On a terminal, a command asks for the password that the server wants."""

import os
import pty
import subprocess
from contextlib import suppress

from harness.cluster import SMALL_SEGMENTS
from harness.command import program_path


def on_terminal(*args, answer):
    """Runs bbpipe on a terminal of its own, and types `answer` at a prompt."""
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", program_path(), *args], stdin=theirs, stdout=theirs, stderr=theirs
    ) as run:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
                if screen.endswith(b"Password: "):
                    os.write(ours, answer + b"\n")
    os.close(ours)
    return run.returncode, screen.decode()


def test_password_is_asked_for_and_a_wrong_one_is_not_blamed_on_pg_hba_conf(new_cluster, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    source.sql("SET password_encryption = 'scram-sha-256'; ALTER ROLE postgres PASSWORD 'sesame'")
    source.enable_tls()
    source.set_hba("hostssl replication all 127.0.0.1/32 scram-sha-256", "hostssl all all 127.0.0.1/32 scram-sha-256")
    code, screen = on_terminal("backup", source.dsn, workdir / "a", answer=b"sesame")
    assert (code, "error" in screen, "sesame" in screen) == (0, False, False)
    assert on_terminal("doctor", "--dsn", source.dsn, answer=b"sesame")[0] == 0
    assert "Password:" not in on_terminal("backup", source.dsn, workdir / "b", "-w", answer=b"")[1]
    for command in (["backup", source.dsn, workdir / "b"], ["doctor", "--dsn", source.dsn]):
        code, screen = on_terminal(*command, answer=b"wrong")
        assert (code, screen.count("password authentication failed"), "pg_hba" in screen) == (1, 1, False)
