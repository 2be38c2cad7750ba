"""Azure Blob Storage, on Azurite: each kind of key, the limits on blocks, and what a failed run leaves."""

import base64
import json
import signal
import time
from contextlib import contextmanager

import pytest

from bbpipe.config import Azure, Job, Source, Target
from bbpipe.plan.stores import store_at
from harness.azure import ACCOUNT_KEY, azure_server
from harness.certificates import make_certificates
from harness.command import Running, bbpipe
from harness.images import MIB
from harness.relay import Relay
from harness.unreliable import unreliable
from harness.waiting import wait_until


@contextmanager
def uploading(az, source, place, *options, env):
    with (
        Relay(source.port, only="BASE_BACKUP", stall_after_bytes=30 * MIB) as relay,
        Running("backup", relay.dsn, place, *options, env=env) as running,
    ):
        wait_until(lambda: "base.tar" in az.uploads(place) or running.process.poll(), "a block")
        yield running, relay


@pytest.mark.slow
def test_account_key_and_sas_token_work_and_wrong_ones_are_not_shown(az, primary):
    place, token = az.place(), az.sas_token()
    bbpipe(
        "backup",
        primary.dsn,
        place,
        "--compress=lz4",
        "--set=azure.tier=cool",
        env=az.keyless_env | {"AZURE_STORAGE_SAS_TOKEN": token},
    )
    assert {az.blob(place, name).get_blob_properties().blob_tier for name in az.keys(place)} == {"Cool"}
    bbpipe("verify", place, env=az.keyless_env | {"AZURE_STORAGE_KEY": ACCOUNT_KEY})
    signature = token.partition("sig=")[2]
    for name, value, code in (
        ("KEY", f"AAAA{ACCOUNT_KEY}", 1),
        ("KEY", f"é{ACCOUNT_KEY}"[:-3], 2),
        ("SAS_TOKEN", token.replace("sp=r", "sp="), 1),
        ("SAS_TOKEN", signature, 2),
        ("CONNECTION_STRING", f"AccountKey={ACCOUNT_KEY}", 2),
        ("KEY", "", 2),
    ):
        result = bbpipe(
            "verify", place, "-v", "--json", env=az.keyless_env | {f"AZURE_STORAGE_{name}": value}, check=False
        )
        said = result.stdout + result.stderr
        assert (result.returncode, ACCOUNT_KEY[:20] in said, signature[:20] in said) == (code, False, False), said
    assert "create the container" in bbpipe("list", "az://absent/place", env=az.env, check=False).stderr


@pytest.mark.slow
def test_sas_token_that_expires_during_a_run_is_read_again(az, primary, workdir):
    place, path = az.place(), workdir / "token"
    path.write_text(az.sas_token(seconds := 8))
    ends = time.monotonic() + seconds
    with uploading(az, primary, place, f"--set=azure.sas_file={path}", env=az.keyless_env) as (running, relay):
        time.sleep(max(0, ends - time.monotonic()))
        relay.resume()
        wait_until(lambda: "AuthorizationFailure" in running.stderr, "the token to be refused")
        path.write_text(f"?{az.sas_token()}\r\n", "utf-8-sig")
        assert running.wait().returncode == 0, running.stderr
    bbpipe("verify", place, env=az.env)


def login_token():
    """Azurite checks its claims, and not its signature."""
    now = int(time.time())
    claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/x/", "iat": now - 60, "nbf": now - 60}
    parts = ({"alg": "RS256", "typ": "JWT"}, claims | {"exp": now + 3600}, {})
    text = b".".join(base64.urlsafe_b64encode(json.dumps(each).encode()).rstrip(b"=") for each in parts)
    return {"accessToken": text.decode(), "expires_on": now + 3600}


@pytest.mark.slow
def test_credential_chain_behind_a_private_authority(az, primary, workdir):
    (workdir / "az").write_text(f"#!/bin/sh\necho '{json.dumps(login_token())}'\n")
    (workdir / "az").chmod(0o755)
    certificates = make_certificates(workdir / "tls")
    with azure_server(certificates) as server:
        # The chain is held to the login of `az`, so that it asks no other address.
        place, env = server.place(), server.keyless_env | {"PATH": f"{workdir}:/usr/bin:/bin"}
        untrusted = bbpipe("list", place, "--set=azure.retry_seconds=0", env=env, check=False)
        assert (untrusted.returncode, "set azure.ca_file" in untrusted.stderr) == (1, True)
        trust, env["REQUESTS_CA_BUNDLE"] = (
            f"--set=azure.ca_file={certificates.ca}",
            "/etc/ssl/certs/ca-certificates.crt",
        )
        bbpipe("backup", primary.dsn, place, "--compress=lz4", trust, env=env)
        bbpipe("verify", place, trust, env=env)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_blocks_of_a_failed_run_are_dropped(number, az, primary):
    place = az.place()
    with uploading(az, primary, place, env=az.env) as (running, _):
        # A block that is still on its way could arrive after the others were dropped. The relay lets three through.
        blob = az.blob(place, "base.tar")
        wait_until(lambda: len(blob.get_block_list("uncommitted")[1]) == 3, "every block to arrive")
        running.signal_stage("supervisor", number)
        assert running.wait().returncode != 0
    if number == signal.SIGKILL:
        bbpipe("discard", place, env=az.env)
    assert az.keys(place, uncommitted=True) == []


def test_fifty_terabytes_stay_within_the_limits_on_blocks_and_names(az, monkeypatch):
    for name, value in az.env.items():
        monkeypatch.setenv(name, value)
    store = store_at(
        az.place(), Job(Source(type="backup"), Target(type="blackhole"), azure=Azure(endpoint=az.endpoint))
    )
    limits, upload = store.upload_limits(), store.start_upload("base.tar")
    assert limits.max_parts == 50_000 and 50e12 / (limits.max_parts * limits.min_part_bytes) < 240
    receipts = [store.put_part("base.tar", upload, number, b"%d," % number) for number in (1, limits.max_parts)]
    store.complete_upload("base.tar", upload, receipts, 8)
    assert store.get("base.tar") == b"1,50000,"


@pytest.mark.slow
def test_outage_is_waited_out(az, primary):
    place, seen = az.place(), set()

    def first_try_fails(method, path):
        is_new = (method, path) not in seen
        seen.add((method, path))
        is_download = method == "GET" and "?" not in path
        return ("cut" if is_download else ["503", "reset", "lose answer"][len(seen) % 3]) if is_new else None

    with unreliable(az, first_try_fails) as flaky:
        bbpipe("backup", primary.dsn, f"{place}/1", "--compress=lz4", env=flaky.env)
        bbpipe("verify", place, env=flaky.env)
