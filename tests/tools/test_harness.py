"""The proofs and faults that other tests rely on can really fail, and really happen."""

import errno
import socket
import subprocess
import sys

import psycopg
import pytest

from harness.ports import reserve_port
from harness.proof import assert_restores
from harness.relay import Message, Relay
from harness.seccomp import deny_syscall
from harness.tap import Tap


@pytest.mark.slow
def test_proof_accepts_a_copy_and_refuses_damage_or_other_rows(postgres, new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT 1 AS t")
    for name in ("good", "damaged", "stale"):
        source.run("pg_basebackup", "-D", workdir / name, "-cfast", "--no-sync")
    assert_restores(postgres, workdir / "good", source, check_indexes=postgres.major >= 14)

    (workdir / "damaged" / source.value("SELECT pg_relation_filepath('t')")).write_bytes(bytes(8192))
    with pytest.raises(AssertionError, match="pg_verifybackup refuses"):
        assert_restores(postgres, workdir / "damaged", source)

    source.sql("UPDATE t SET t = 2")
    with pytest.raises(AssertionError, match="differ"):
        assert_restores(postgres, workdir / "stale", source)


@pytest.mark.slow
def test_standby_follows_a_tls_primary_under_load(new_cluster, workdir):
    source = new_cluster()
    with psycopg.connect(source.tls_dsn(source.enable_tls())) as connection:
        assert connection.pgconn.ssl_in_use
    source.add_tablespace("space", workdir / "space")
    source.pgbench_init(1)
    with source.pgbench_load():
        standby = source.make_standby()
    standby.wait_for_catchup(source)
    standby.promote()
    assert standby.digest() == source.digest()


def test_relay_touches_only_the_chosen_replies(primary):
    def shout(message):
        return Message(b"D", message.body.upper()) if message.kind == b"D" else message

    with (
        Relay(primary.port, only="VALUES", rewrite_message=shout, cut_after_bytes=1000) as relay,
        psycopg.connect(relay.dsn, autocommit=True) as connection,
    ):
        assert connection.execute("SELECT 'a'").fetchall() == [("a",)]
        assert connection.execute("VALUES ('a')").fetchall() == [("A",)]
        with pytest.raises(psycopg.OperationalError):
            connection.execute("VALUES (repeat('a', 2000))")
    assert relay.sent_bytes == 1000


def test_reserved_port_is_taken_but_a_server_can_listen_on_it():
    with reserve_port() as reservation, socket.socket() as stranger:
        address = reservation.getsockname()
        with pytest.raises(OSError, match="already in use"):
            stranger.bind(address)
        with socket.create_server(address) as server, socket.create_connection(address) as client:
            accepted, peer = server.accept()
            accepted.close()
            assert peer == client.getsockname()


def test_denied_system_call_fails_with_the_chosen_errno(workdir):
    command = [*deny_syscall("fallocate", errno.ENOSPC), "fallocate", "-l1", workdir / "file"]
    assert b"No space left" in subprocess.run(command, capture_output=True, env={"PATH": "/usr/bin"}).stderr


@pytest.mark.parametrize(
    "code",
    [
        "import pickle; pickle.dumps(1)",
        "from pickle import loads; loads(b'N.')",
        "from multiprocessing import Pipe; ends = Pipe(); ends[0].send(1)",
    ],
)
def test_tap_sees_even_a_pickle_that_names_no_class(code, workdir):
    tap = Tap(workdir / "tap")
    subprocess.run([sys.executable, "-c", code], env=tap.env, check=True)
    assert tap.pickle_calls()
