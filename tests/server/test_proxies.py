"""A proxy before the server is worked through, or refused before it can do harm."""

import os

import psycopg
import pytest

from harness.command import ONE_SHOT, bbpipe, plain_run
from harness.pooler import pgbouncer
from harness.proof import assert_restores, verifybackup
from harness.relay import Balancer, Message, Relay

SLOTS = "SELECT slot_name FROM pg_replication_slots"
LOCAL, FETCH = ["--set=source.type=local"], ["--set=wal.method=fetch"]


@pytest.mark.needs("pgbouncer")
@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_pooler_is_refused_before_anything_is_set(mode, primary, workdir):
    changed = "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'"
    with pgbouncer(primary, mode) as dsn:
        for options in (LOCAL, [*LOCAL, f"--set=source.pgdata={primary.datadir}"], FETCH):
            result = bbpipe(*plain_run(dsn, workdir / "copy", *options), check=False)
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
            bbpipe(*plain_run(relay.dsn, workdir / path, *LOCAL, *options))
            assert (any("pg_drop_replication_slot" in query for query in relay.queries), source.sql(SLOTS)) == (
                True,
                [],
            )
    verifybackup(postgres, workdir / "copy")


@pytest.mark.parametrize("options", [[], ["--slot=s1"], ["--set=wal.temporary_slot=false"]])
def test_balancer_that_splits_data_and_wal_is_caught(options, pair, workdir):
    # The planner's SQL connection comes first. Of the stages' connections, only the first goes to the primary.
    with Balancer(pair[1].port, pair[0].port, pair[1].port, pair[1].port) as balancer:
        result = bbpipe("clone", balancer.dsn, workdir / "copy", "--set=io.sync=off", *ONE_SHOT, *options, check=False)
    assert (result.returncode, "reached different servers" in result.stderr) == (1, True), result.stderr
    assert not any(query.startswith(("BASE_BACKUP", 'CREATE_REPLICATION_SLOT "s1"')) for query in balancer.queries)
