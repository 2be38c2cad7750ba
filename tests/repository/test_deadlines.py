"""No request to a remote store can hang, a slow link still works, and a refusal in mid-upload is heard."""

import json
import os
import random
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from bbpipe.config import S3, Azure, Job, Source, Target
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece
from bbpipe.plan.stores import store_at
from bbpipe.repository.stores import deadline
from bbpipe.repository.stores.deadline import Deadline, Limit, TooSlow
from harness.certificates import make_certificates
from harness.images import MIB
from harness.narrow import narrowed
from harness.s3 import ACCESS_KEY, SECRET_KEY, S3Server, find_minio, minio_server
from harness.trees import is_running
from harness.unreliable import unreliable
from harness.waiting import wait_until

both_stores = pytest.mark.parametrize("server", ["minio", "az"], indirect=True)


@pytest.fixture
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def open_at(monkeypatch):
    """Opens a new place. By default, each request is made only once."""

    def open_at(server, place=None, *, env=None, **settings):
        for name, value in (server.env | (env or {})).items():
            monkeypatch.setenv(name, str(value))
        settings = {"endpoint": server.endpoint, "ca_file": server.ca and str(server.ca), "retry_seconds": 0} | settings
        section = {"s3": S3(**settings)} if isinstance(server, S3Server) else {"azure": Azure(**settings)}
        return store_at(place or server.place(), Job(Source(type="backup"), Target(type="blackhole"), **section))

    return open_at


@contextmanager
def serving(handle):
    """A server on loopback that calls `handle` with one connection after another. Gives its port."""

    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client, suppress(OSError):
                    handle(client)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def trickle(client, start):
    client.sendall(start)
    while True:
        client.sendall(b"x")
        time.sleep(0.05)


def test_time_is_earned_by_moving_bytes_and_cannot_be_saved_up(monkeypatch):
    def lasts(limit, bytes_each_second):
        monkeypatch.setattr(deadline, "time", clock := type("Clock", (), {"monotonic": lambda: 0}))
        attempt = Deadline(limit)
        attempt.earn(1 << 30)
        for second in range(1, 1000):
            clock.monotonic = lambda second=second: second
            try:
                attempt.check("it is a test")
            except TooSlow:
                return second
            attempt.earn(bytes_each_second)
        return None

    assert lasts(Limit(30), 1) == 31
    assert lasts(Limit(30), 2200) is None
    assert lasts(Limit(30).hurried(), MIB) == 6
    assert lasts(Limit(30).lengthy(), 0) == 31
    assert lasts(Limit(30).lengthy(), 1) == 601


@both_stores
def test_request_that_trickles_or_is_not_read_times_out(server, open_at):
    place, large = server.place(), bytes(8 * MIB)
    server.put(place, "file", bytes(100_000))
    cases = [
        ("trickle headers", lambda: store.put("new", b"x")),
        ("trickle body", lambda: store.get("file")),
        ("trickle body", lambda: store.items()),
        ("read slowly", lambda: store.put("new", large)),
        ("read nothing", lambda: store.put("new", large)),
    ]
    with unreliable(server, lambda method, path: fault) as relay:
        store = open_at(relay, place, timeout_seconds=0.3)
        for fault, call in cases:  # noqa: B007
            with pytest.raises(RunError, match="timed out after"):
                call()


@both_stores
def test_hurried_request_does_not_wait_for_the_timeout_and_nothing_waits_behind_it(server, open_at, monkeypatch):
    monkeypatch.setattr(deadline, "HURRIED_TIMEOUT_SECONDS", 0.3)
    is_stuck = threading.Event()

    def choose(method, path):
        if "stuck" in path:
            is_stuck.set()
            return "trickle headers"
        return None

    def get_stuck():
        with suppress(RunError):
            store.get("stuck")

    with unreliable(server, choose) as relay:
        store = open_at(relay, timeout_seconds=3600)
        (thread := threading.Thread(target=get_stuck)).start()
        assert is_stuck.wait(60)
        with store.hurried(), pytest.raises(RunError, match="timed out after"):
            store.get("stuck too")
        store.put("file", b"x")
        assert thread.is_alive()
    thread.join()


@both_stores
def test_slow_link_may_take_longer_than_the_timeout(server, open_at):
    content = random.Random(1).randbytes(6 * MIB)
    with narrowed(server.port, 2 * MIB) as port:
        store = open_at(type(server)(port), timeout_seconds=2, retry_seconds=30)
        store.put("file", content)
        assert store.read(Piece(b"file", 0, len(content))) == content


@both_stores
def test_handshake_or_tunnel_that_trickles_times_out(server, open_at, workdir):
    authority = make_certificates(workdir / "tls").ca
    with (
        serving(lambda client: trickle(client, b"\x16\x03\x03\x40\x00")) as port,
        pytest.raises(RunError, match=r"timed out|timeout"),
    ):
        open_at(type(server)(port, authority), timeout_seconds=0.3).items()
    with serving(lambda client: trickle(client, b"HTTP/1.1 200 OK\r\nVia: ")) as port:
        env = {"https_proxy": f"http://127.0.0.1:{port}", "NO_PROXY": "", "no_proxy": ""}
        with pytest.raises(RunError, match="timed out after"):
            open_at(type(server)(port, authority), env=env, timeout_seconds=0.3).items()


@both_stores
def test_name_lookup_that_hangs_times_out_and_a_dead_address_is_passed_over(server, open_at, monkeypatch):
    look_up, is_answering = socket.getaddrinfo, threading.Event()

    def resolver(host, *rest):
        if host != "localhost":
            return look_up(host, *rest)
        is_answering.wait()
        return look_up("127.0.0.2", *rest) + look_up("127.0.0.1", *rest)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    by_name = {"endpoint": server.endpoint.replace("127.0.0.1", "localhost"), "env": {"no_proxy": "localhost"}}
    with socket.socket() as dead:
        dead.bind(("127.0.0.2", server.port))
        with pytest.raises(RunError, match="in looking up localhost"):
            open_at(server, timeout_seconds=0.2, **by_name).items()
        is_answering.set()
        assert open_at(server, **by_name).items() == {}


def test_program_for_the_keys_that_hangs_is_killed_and_run_again(minio, open_at, workdir, monkeypatch):
    # Keys that end this soon are renewed for each request.
    ends = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 300))
    keys = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY, "Expiration": ends}
    (workdir / "keys").write_text(json.dumps(keys))
    (workdir / "get").write_text(f"cd {workdir}; if [ -e hang ]; then echo $$ >pid; exec sleep 600; fi; cat keys")
    (workdir / "credentials").write_text(f"[default]\ncredential_process = sh {workdir}/get\n")
    env = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_SHARED_CREDENTIALS_FILE": workdir / "credentials"}
    store = open_at(minio, env=env, timeout_seconds=29)
    for _ in ("the first keys", "their renewal"):
        (workdir / "hang").touch()
        with monkeypatch.context() as patch, store.hurried(), pytest.raises(RunError, match="in getting the keys"):
            patch.setattr(deadline, "HURRIED_TIMEOUT_SECONDS", 1)
            patch.setattr(deadline, "LEAST_KEYS_SECONDS", 1)
            store.items()
        wait_until(lambda: not is_running(int((workdir / "pid").read_text())), "the program to end")
        (workdir / "hang").unlink()
        assert store.items() == {}


def test_azure_login_that_hangs_times_out(az, open_at, workdir, monkeypatch):
    released = threading.Event()

    class Hanging:
        def get_token_info(self, *scopes, **options):
            released.wait()

    monkeypatch.setattr("azure.identity.DefaultAzureCredential", Hanging)
    monkeypatch.setattr(deadline, "LEAST_KEYS_SECONDS", 0.2)
    over_tls = type(az)(az.port, make_certificates(workdir / "tls").ca)
    with pytest.raises(RunError, match="in getting a token"):
        open_at(over_tls, env=over_tls.keyless_env, timeout_seconds=0.2).items()
    released.set()


def test_refusal_of_a_large_upload_over_tls_and_a_slow_link_is_the_stores_own(open_at, workdir):
    if not find_minio():
        pytest.skip("needs MinIO")
    certificates, large = make_certificates(workdir / "tls"), bytes(32 * MIB)
    with minio_server(certificates) as minio, narrowed(minio.port, MIB) as port:
        minio.put(place := minio.place(), "taken", b"x")
        slow = S3Server(port, certificates.ca)
        assert not open_at(slow, place, retry_seconds=20, timeout_seconds=8).put_if_absent("taken", large)
        with pytest.raises(RunError, match="InvalidAccessKeyId"):
            open_at(slow, place, env={"AWS_ACCESS_KEY_ID": "withdrawn"}, retry_seconds=21, timeout_seconds=8).put(
                "new", large
            )


@both_stores
@pytest.mark.parametrize("ending", ["answers and closes", "only answers", "only closes"])
def test_refusal_from_the_headers_is_heard_and_only_a_repeat_asks_leave(server, open_at, workdir, ending):
    certificates, heads = make_certificates(workdir / "tls"), []
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates.server_cert, certificates.server_key)
    body = b"<Error><Code>NotToday</Code></Error>"
    refusal = b"HTTP/1.1 403 No\r\nx-ms-error-code: NotToday\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)

    def refuse(client):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with tls.wrap_socket(client, server_side=True) as secure:
            heads.append(secure.recv(1 << 14))
            if b"100-continue" in heads[-1] or ending != "only closes":
                secure.sendall(refusal)
            if ending == "only answers":
                left_open.enter_context(socket.socket(fileno=os.dup(secure.fileno())))

    with serving(refuse) as port, ExitStack() as left_open:
        store = open_at(type(server)(port, certificates.ca), retry_seconds=60, timeout_seconds=4)
        # A new thread has seen no upload break.
        with ThreadPoolExecutor(1) as thread:
            for _ in range(2):
                with pytest.raises(RunError, match="NotToday"):
                    thread.submit(store.put, "file", bytes(16 * MIB)).result()
    expected = [False, True, False, True] if ending == "only closes" else [False, False]
    assert [b"100-continue" in head for head in heads] == expected


@both_stores
def test_upload_that_asks_leave_is_stored(server, open_at):
    faults, content = ["reset"], random.Random(2).randbytes(MIB)
    with unreliable(server, lambda method, path: faults.pop() if faults else None) as relay:
        store = open_at(relay, retry_seconds=60)
        store.put("file", content)
        assert store.get("file") == content


@both_stores
def test_success_that_comes_before_the_upload_has_been_read_is_none(server, open_at):
    marks = b'x-amz-request-id: 1\r\nx-ms-request-id: 1\r\nETag: "1"\r\nContent-Length: 0\r\n\r\n'
    status = b"200" if isinstance(server, S3Server) else b"201"

    def hasty(client):
        client.recv(1 << 14)
        client.sendall(b"HTTP/1.1 %b OK\r\n%b" % (status, marks))

    with serving(hasty) as port, pytest.raises(RunError):
        open_at(type(server)(port), retry_seconds=0.3).put("file", bytes(16 * MIB))
