"""A program gets from the Python API what a person gets from the commands, and its process stays as it was."""

import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest

import bbpipe as api
from bbpipe.cli import make_parser
from bbpipe.operations.requests import DrillRequest
from bbpipe.operations.settings import values_of
from harness.account import make_server_dir, scratch_dir
from harness.archiving import archive_now
from harness.cluster import Cluster
from harness.command import Running, bbpipe
from harness.marks import mark, marking_server
from harness.ports import reserve_port
from harness.trees import is_running, listing
from harness.waiting import wait_until

MEASURED = {"stages", "bottleneck", "plan"}


@pytest.fixture(scope="module")
def site(postgres):
    """A server, its place with the backups `a` and `b`, and the first of two commits that came after them."""
    with scratch_dir() as home, ExitStack() as running:
        place = make_server_dir(home / "place")
        server = marking_server(
            lambda **how: running.enter_context(Cluster.create(postgres, home / "db", **how)), place
        )
        for name in "ab":
            bbpipe("backup", server.dsn, place / name, "--compress=lz4")
        first = mark(server, 1)
        mark(server, 2)
        archive_now(server)
        yield server, place, first


def without_timing(value):
    if isinstance(value, dict):
        return {key: without_timing(each) for key, each in value.items() if not ("seconds" in key or key in MEASURED)}
    return [without_timing(each) for each in value] if isinstance(value, list) else value


def assert_same(result, *command):
    printed = bbpipe(*command, "--json", check=False).report
    assert without_timing(json.loads(msgspec.json.encode(result))) == without_timing(printed)


def process_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return dict(os.environ), handlers, set(threading.enumerate()), sorted(os.listdir("/proc/self/fd"))


def test_status_equals_the_commands_and_leaves_the_caller_alone(site, capfd):
    server, place, _ = site
    before = process_state()
    status = api.status(place, dsn=server.dsn)
    assert process_state() == before
    assert isinstance(status, api.PlaceStatus)
    assert status.ok and status.server_seen
    late = api.status(str(place), max_age=0.001, dsn=server.dsn, no_server=True)
    assert not late.ok and late.server_seen is None
    assert_same(api.status(place), "status", place)
    assert capfd.readouterr() == ("", "")


def test_list_equals_the_commands(site):
    _, place, _ = site
    backups, archives = api.list(place), api.list(place, wal=True)
    assert [each.location for each in backups] == [f"{place}/a", f"{place}/b"]
    assert [type(each) for each in (*backups, *archives)] == [api.Listed, api.Listed, api.ListedArchive]
    assert_same(backups, "list", place)
    assert_same(archives, "list", place, "--wal")


def test_verify_equals_the_commands_and_calls_back_in_the_callers_thread(site):
    _, place, _ = site
    heard = []
    report = api.verify(place, on_notice=lambda notice: heard.append((threading.get_ident(), notice.text)))
    assert report.ok and report.verified_files and report.verified_segments
    assert (threading.get_ident(), f"{report.verified_segments} archived segments verified") in heard
    assert_same(report, "verify", place)


def test_expire_removes_what_the_commands_dry_run_says(site, workdir):
    subprocess.run(["cp", "-a", site[1], place := workdir / "place"], check=True)
    planned = api.expire(place, keep=1, dry_run=True)
    assert_same(planned, "expire", place, "--keep=1", "--dry-run")
    assert api.expire(place, keep=1) == msgspec.structs.replace(planned, dry_run=False)
    assert planned.removed == [f"{place}/a"]
    assert not (place / "a").exists()
    (place / "b/base.tar.lz4").write_bytes(b"rubbish")
    assert api.verify([place / "b"]).exit_code == 3


@pytest.mark.needs("bwrap")
def test_drill_equals_the_commands(site, postgres, workdir):
    _, place, first = site
    query, scratch, progress = "TABLE marks", workdir / "scratch", []
    options = {"bindir": postgres.bindir, "query": query, "target_time": datetime.fromisoformat(first.time)}
    report = api.drill(place, scratch, no_record=True, on_progress=progress.append, **options)
    assert report.query_rows == [["1"]]
    assert isinstance(progress[0], api.Progress)
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    assert_same(report, "drill", place, scratch, "--no-record", *flags)


@pytest.mark.needs("bwrap")
@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_drill_of_a_caller_that_is_stopped_leaves_nothing(number, site, postgres, workdir):
    before, scratch = listing(place := site[1]), workdir / "scratch"
    code = "import bbpipe, sys; bbpipe.drill(*sys.argv[1:3], bindir=sys.argv[3], query='SELECT pg_sleep(600)')"
    with Running("-c", code, place, scratch, postgres.bindir, program=Path(sys.executable)) as caller:
        wait_until(
            lambda: any("SELECT" in each and "postgres:" in each for each in caller.descendants().values()), "a query"
        )
        pids = caller.descendants()
        caller.send_signal(number)
        result = caller.wait()
    if number == signal.SIGINT:
        assert result.stderr.endswith("KeyboardInterrupt\n")
        assert not scratch.exists()
    wait_until(lambda: not any(map(is_running, pids)), "the server to end")
    assert not scratch.exists()
    assert listing(place) == before


@pytest.mark.parametrize(
    "call", ["verify(PLACE, max_rate='64kB/s', on_progress=fork)", "run(SLOW_JOB, on_progress=fork)"]
)
def test_work_ends_with_its_caller_though_a_fork_of_that_lives_on(call, site):
    code = f"""if True:
        import os, time
        from bbpipe import *
        def fork(progress):
            if not (pid := os.fork()):
                os.closerange(0, 3)
                time.sleep(600)
            print(pid, open(f"/proc/self/task/{{os.getpid()}}/children").read(), flush=True)
            os._exit(0)
        PLACE = "{site[1]}/a"
        SLOW_JOB = Job(Source(type="backup", path=[PLACE], max_rate=65536), Target(type="blackhole"))
        {call}
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        fork, *children = map(int, caller.stdout.readline().split())
    try:
        [work] = set(children) - {fork}
        wait_until(lambda: not is_running(work), "the work to end", 15)
        assert is_running(fork)
    finally:
        os.kill(fork, signal.SIGKILL)


def test_callers_default_timeout_for_sockets_does_not_count(site, request):
    socket.setdefaulttimeout(0.001)
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    assert len(api.list(site[1])) == 2
    assert api.run(api.Job(api.Source(type="backup", path=[site[1] / "a"]), api.Target(type="blackhole"))).ok


def test_exception_at_a_warning_keeps_expire_from_removing(site, workdir):
    subprocess.run(["cp", "-a", site[1], place := workdir / "place"], check=True)
    subprocess.run(["cp", "-a", place / "b", place / "c"], check=True)
    (place / "c/backup_manifest").write_text("x")
    before, heard = listing(place), []

    def stop(notice):
        time.sleep(1)
        raise KeyError

    with pytest.raises(KeyError):
        api.expire(place, keep=1, on_notice=stop)
    assert listing(place) == before
    assert api.expire(place, keep=1, on_notice=heard.append).removed == [f"{place}/a"]
    assert heard[0].level == "warning"


@pytest.mark.parametrize(
    ("path", "options"), [("copy", {"dry_run": None}), ("copy", {"on_notice": 5}), (b"copy", {}), (object(), {})]
)
def test_run_refuses_a_bad_argument_before_it_does_anything(path, options, site, workdir, monkeypatch):
    monkeypatch.chdir(workdir)
    job = api.Job(api.Source(type="backup", path=[site[1] / "a"]), api.Target(type="tar", path=path))
    assert api.run(job, **options).exit_code == 2
    assert not any(workdir.iterdir())


def test_values_from_results_serve_as_arguments(site, workdir):
    backup = api.list(place := site[1])[0]
    assert api.status(place, cluster=backup.system_id).ok
    assert api.verify(place, cluster=backup.system_id, dry_run=True).ok
    assert values_of(DrillRequest(place, workdir, target_timeline=backup.timeline))["target"] == {"timeline": "1"}
    assert "nothing of the cluster 7" in api.status(place, cluster="7").problems[0].message
    assert api.status(place, set=["source.cluster=7"]).ok
    with pytest.raises(api.UsageError, match="the place is empty"):
        api.verify("")


def test_calls_at_once_share_neither_keys_nor_notices(site, keys, workdir):
    for name, key in zip("ab", keys, strict=False):
        bbpipe("copy", site[1] / name, workdir / name / "copy", f"--encrypt-to={key.recipient}")

    def verify(name, key):
        heard = []
        report = api.verify(workdir / name, identity=key.path, on_notice=heard.append)
        return report.exit_code, [each.text.split(",")[0] for each in heard if each.text.startswith("taking")]

    with ThreadPoolExecutor(3) as pool:
        a, b, b_with_key_of_a = pool.map(verify, "abb", [keys[0], keys[1], keys[0]])
    assert a == (0, [f"taking {workdir}/a/copy"])
    assert b == (0, [f"taking {workdir}/b/copy"])
    assert b_with_key_of_a == (4, [])


def test_store_that_fails_raises_but_is_a_verdict_of_status(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    with reserve_port() as closed:
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        s3, notices = api.S3(endpoint=endpoint, region="us-east-1", retry_seconds=0.2), []
        with pytest.raises(api.RunError, match=endpoint):
            api.list("s3://bucket/place", s3=s3, on_notice=notices.append)
        assert "trying again" in notices[0].text
        assert endpoint in api.status("s3://bucket/place", s3=s3).problems[0].message


@pytest.mark.parametrize(
    ("function", "arguments", "words"),
    [
        ("expire", {}, "must be told what to keep"),
        ("expire", {"keep": True}, "keep has a value"),
        ("expire", {"keep": 1, "dry_run": None}, "dry_run has a value"),
        ("status", {"max_age": float("nan")}, "max_age has a value"),
        ("status", {"accept": "wal-gap"}, "accept has a value"),
        ("list", {"config": "a\0b"}, "config has a value"),
        ("list", {"identity": b"/a/key"}, "identity has a value"),
        ("list", {"identity": object()}, "identity has a value"),
        ("verify", {"at": "soon"}, "is not a time"),
        ("drill", {"scratch": "s3://bucket", "as_of": datetime.now(UTC)}, "must be a local path"),
    ],
)
def test_bad_input_raises_usage_error(function, arguments, words, site):
    with pytest.raises(api.UsageError, match=words):
        getattr(api, function)(site[1], **arguments)


@pytest.mark.parametrize("name", ["status", "list", "verify", "expire", "drill"])
def test_every_flag_but_those_for_output_is_an_argument(name):
    flags = set(vars(make_parser().parse_args([name, "operand"])))
    flags -= {"json", "quiet", "verbose", "progress", "prometheus", "command", "only_runs_job", "location", "locations"}
    arguments = set(inspect.signature(getattr(api, name)).parameters)
    assert flags == arguments - {"place", "s3", "azure", "on_notice", "on_progress"}


def test_star_import_gives_every_name_but_leaves_the_builtin_list():
    exec("from bbpipe import *", names := {})
    assert names["drill"] is api.drill
    assert "list" not in names
