"""TLS, MPTCP, several hosts, and peers that go silent."""

import os
import re
import socket
import subprocess
import time

import pytest

from bbpipe.pgformats import backup_reply
from bbpipe.pgformats.tar import Kind, TarDecoder, TarMember
from bbpipe.pgformats.wire import Data
from bbpipe.server.channels import LibpqChannel
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint, parse_dsn
from harness.command import ONE_SHOT, Running, bbpipe
from harness.links import SERVER_ADDRESS, shaped_links
from harness.proof import assert_restores, verifybackup
from harness.relay import Relay
from harness.streams import flip_bit
from harness.waiting import wait_until

mptcp = [pytest.mark.root, pytest.mark.needs("ip", "tc", "mptcpize")]


def needs_mptcp(test):
    return mptcp[0](mptcp[1](test))


@pytest.mark.parametrize("version", ["TLSv1.2", "TLSv1.3"])
@pytest.mark.slow
def test_tls_with_every_check_of_libpq_on_the_fast_path(version, postgres, new_cluster, workdir):
    source = new_cluster(settings={"ssl_max_protocol_version": version, "password_encryption": "scram-sha-256"})
    source.sql("ALTER ROLE postgres PASSWORD 'secret'")
    certificates = source.enable_tls()
    source.set_hba("hostssl replication all 127.0.0.1/32 scram-sha-256 clientcert=verify-full")
    dsn = f"{source.tls_dsn(certificates)} password=secret channel_binding=require"
    client = f"sslcert={certificates.client_cert} sslkey={certificates.client_key}"
    report = bbpipe("clone", f"{dsn} {client}", workdir / "copy", "--json").report
    assert (report["tls"], "libpq" in str(report["warnings"])) == (True, False)
    assert_restores(postgres, workdir / "copy", source)
    for wrong in (dsn, f"{dsn} {client} host=other.invalid hostaddr=127.0.0.1"):
        result = bbpipe("clone", wrong, workdir / "refused", check=False)
        assert (result.returncode, "certificate" in result.stderr) == (1, True)


def test_changed_tls_record_ends_the_run(new_cluster, workdir):
    source = new_cluster()
    source.enable_tls()
    with Relay(source.port, rewrite=lambda data: flip_bit(data, 99) if len(data) > 20_000 else data) as relay:
        result = bbpipe(
            "clone", f"{relay.dsn} sslmode=require", workdir / "copy", "--set=wal.method=fetch", *ONE_SHOT, check=False
        )
    assert (result.returncode, "TLS: " in result.stderr, (workdir / "copy").exists()) == (1, True, False)


def test_reply_through_libpq_is_the_same_reply(primary):
    with Connection(Endpoint(parse_dsn(primary.dsn, {}), "off", 30), None) as connection:
        channel, decoder, members = LibpqChannel(connection), backup_reply.ReplyDecoder(connection.major), []
        channel.start("BASE_BACKUP (CHECKPOINT 'fast')" if connection.major >= 15 else "BASE_BACKUP FAST")
        tar, buffer, event = TarDecoder(), memoryview(bytearray(50_000)), None
        while not isinstance(event, backup_reply.Succeeded):
            channel.wait()
            for event in decoder.feed(buffer[: channel.read_into(buffer)]):
                if isinstance(event, Data):
                    members += [each for each in tar.feed(event.pieces) if isinstance(each, TarMember)]
        channel.socket.close()
    tar.finish()
    paths = [member.path for member in members if member.kind is Kind.FILE]
    assert (paths[0], paths[-1], len(paths) > 900) == (b"backup_label", b"global/pg_control", True)


@pytest.mark.parametrize("choice", ["off", "prefer"])
@pytest.mark.sampled
def test_hosts_that_refuse_or_stay_silent_are_passed_over(choice, primary, new_cluster, workdir):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        ports = f"{new_cluster(start=False).port},{mute.getsockname()[1]},{primary.port}"
        dsn = f"host=127.0.0.1,127.0.0.1,127.0.0.1 port={ports} user=postgres connect_timeout=1"
        bbpipe("clone", dsn, workdir / "copy", f"--set=source.mptcp={choice}")
        alone = bbpipe(
            "clone", f"host=127.0.0.1 port={mute.getsockname()[1]} connect_timeout=1", workdir / "x", check=False
        )
    assert "timeout expired" in alone.stderr


def test_mptcp_fallback_is_said_or_refused(primary, workdir):
    result = bbpipe("clone", primary.dsn, workdir / "copy", "--json", env={"PGMPTCP": "1"})
    assert (result.report["transport"], result.stderr.count("not using MPTCP")) == ("tcp", 1)
    result = bbpipe("clone", primary.dsn, workdir / "other", "--set=source.mptcp=require", check=False)
    assert (result.returncode, "mptcpize" in result.stderr) == (1, True)


def serve(source, links, *wrapper):
    source.set_hba("host replication all all trust")
    source.configure({"listen_addresses": "*"})
    source.start([*links.server, *wrapper])
    return f"host={SERVER_ADDRESS} port={source.port} user=postgres"


@needs_mptcp
def test_mptcp_uses_both_links_with_tls_and_keepalives(postgres, new_cluster, workdir):
    source = new_cluster()
    source.enable_tls()
    with shaped_links(2, 60_000_000) as links:
        dsn = serve(source, links, "mptcpize", "run") + " sslmode=require keepalives_idle=777"
        options = ["--set=source.mptcp=require", "--json"]
        with Running("clone", dsn, workdir / "copy", *options, wrapper=links.client) as running:
            wait_until((workdir / "copy/backup_label").exists, "the first file")
            timers = subprocess.check_output([*links.client, "ss", "-Htno", "state", "established"], text=True)
            report = running.wait().report
        source.stop()
    assert (report["ok"], report["transport"], report["subflows"], report["tls"]) == (True, "mptcp", 2, True)
    assert "keepalive,12min" in timers
    verifybackup(postgres, workdir / "copy")


@needs_mptcp
def test_mptcp_opens_more_subflows_between_one_pair_of_addresses(new_cluster, workdir):
    source = new_cluster()
    with shaped_links(1, 200_000_000) as links:
        for port in (5501, 5502, 5503):
            subprocess.run(
                [*links.server, *f"ip mptcp endpoint add {SERVER_ADDRESS} port {port} signal".split()], check=True
            )
        dsn = serve(source, links, "mptcpize", "run")
        report = bbpipe("clone", dsn, workdir / "copy", "--json", env={"PGMPTCP": "1"}, wrapper=links.client).report
        source.stop()
    assert report["subflows"] == 4


def test_silence_in_mid_copy_is_noticed_but_a_long_checkpoint_is_not(primary, workdir):
    impatient = "--set=source.timeout_seconds=1"
    with Relay(primary.port, only="BASE_BACKUP", stall_after_bytes=1 << 20) as relay:
        assert (
            "sent nothing for 1 s"
            in bbpipe("clone", relay.dsn, workdir / "copy", impatient, *ONE_SHOT, check=False).stderr
        )
    spread = "--set=source.checkpoint=spread"
    with (
        Relay(primary.port, only="BASE_BACKUP", stall_after_bytes=0) as relay,
        Running("clone", relay.dsn, workdir / "copy", impatient, spread) as running,
    ):
        wait_until(lambda: re.search('spread checkpoint, .* so far .*checkpoint = "fast"', running.stderr), "the hint")
        time.sleep(1)
        primary.sql("CHECKPOINT")
        relay.resume()
        assert running.wait().returncode == 0


def test_proxy_that_drops_an_idle_connection_during_a_spread_checkpoint(new_cluster, workdir):
    source = new_cluster()
    source.pgbench_init(1)
    source.sql("UPDATE pgbench_accounts SET abalance = 1")
    with Relay(source.port, idle_seconds=5) as proxy:
        options = {"program": "bbpipe-basebackup", "check": False, "timeout_seconds": 20}
        result = bbpipe("-d", proxy.dsn, "-D", workdir / "copy", **options)
    assert (result.returncode, os.listdir(workdir)) == (1, [])
    assert re.search(r"spread checkpoint, 3\.\d s so far .*-c fast", result.stderr), result.stderr
    assert re.search("error: lost the connection.*\n.*proxy.*-c fast", result.stderr), result.stderr


@needs_mptcp
@pytest.mark.slow
def test_dead_peer_is_noticed_during_the_checkpoint(new_cluster, workdir):
    source = new_cluster()
    source.pgbench_init(1)
    with shaped_links(1, None) as links:
        dsn = serve(source, links)
        source.sql("UPDATE pgbench_accounts SET abalance = 1")
        options = ["--set=source.timeout_seconds=2", "--set=source.checkpoint=spread", *ONE_SHOT]
        with Running("clone", dsn, workdir / "copy", *options, wrapper=links.client) as running:
            wait_until(lambda: "spread checkpoint" in running.stderr, "the checkpoint")
            links.go_silent()
            result = running.wait(40)
        source.stop("immediate")
    assert (result.returncode, "timed out" in result.stderr) == (1, True)
