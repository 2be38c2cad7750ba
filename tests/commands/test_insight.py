"""The display, the Python API, and the commands that show where the time goes."""

import json
import os
import pty
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from xml.etree import ElementTree

import pytest

import bbpipe as api
from harness.checkout import CHECKOUT
from harness.command import bbpipe, program_path
from harness.images import MIB, loop_image, ramfs, throttled, with_small_shm
from harness.proof import verifybackup
from harness.seccomp import deny_syscall
from harness.trees import listing

EXAMPLE = CHECKOUT / "configs/clone.toml"
SLOW = "--set=source.max_rate=30MB/s"


def aimed(source, path):
    return ["-c", EXAMPLE, f"--set=source.dsn={source.dsn}", f"--set=target.path={path}"]


def test_terminal_shows_the_bar_each_stage_and_a_summary(primary, workdir):
    ours, theirs = pty.openpty()
    with subprocess.Popen([program_path(), "clone", primary.dsn, workdir / "copy", SLOW], stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
    os.close(ours)
    text = screen.decode()
    assert process.returncode == 0
    assert re.search(r"█+░+ +\d+%  [\d.]+ MiB of about [\d.]+ MiB, [\d.]+ MB/s, [\d.]+ s left", text)
    assert re.search(r"parse +[\d.]+ MB/s  [█░]+ +\d+%  [█░]+ +\d+%", text)
    assert re.search(r"done: [\d.]+ MiB in [\d.]+ s \([\d.]+ MB/s\), of which the final sync took", text)


def test_json_lines_and_pids(primary, workdir):
    result = bbpipe("clone", primary.dsn, workdir / "copy", SLOW, "--progress=json", "-v")
    events = [json.loads(line) for line in result.stderr.splitlines()]
    counts = [event["bytes"] for event in events if event["event"] == "progress"]
    assert counts == sorted(counts)
    assert 0 < counts[len(counts) // 2] < events[-1]["bytes"]
    assert (events[-1]["event"], events[-1]["ok"]) == ("report", True)
    assert re.search(r"stage parse has pid \d+", result.stderr)


def test_closed_stderr_does_not_fail_a_copy(postgres, primary, workdir):
    bbpipe("clone", primary.dsn, workdir / "copy", "-v", wrapper=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
    verifybackup(postgres, workdir / "copy")


def job(source, path, **settings):
    return api.Job(
        api.Source(type="replication", dsn=source.dsn, **settings),
        api.Target(type="directory", path=str(path), resume=False),
    )


def test_api_from_several_threads(postgres, primary, workdir):
    seen = []
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda name: api.run(job(primary, workdir / name), on_progress=seen.append), "abc"))
    assert [report.ok for report in reports] == [True] * 3
    assert isinstance(seen[0], api.Progress)
    for name in "abc":
        verifybackup(postgres, workdir / name)
    failed = api.run(job(primary, workdir / "a"))
    assert (failed.ok, failed.exit_code, "not empty" in failed.errors[0].message) == (False, 1, True)
    assert api.run(job(primary, workdir / "d", checkpoint="soon")).exit_code == 2


def test_exception_in_a_callback_cancels_and_cleans_up(primary, workdir):
    def on_progress(progress):
        if progress.bytes:
            raise LookupError

    with pytest.raises(LookupError):
        api.run(job(primary, workdir / "copy", max_rate=1 << 20), on_progress=on_progress)
    assert listing(workdir) == {}


def test_diagnose_climbs_the_ladder_and_leaves_nothing(postgres, new_cluster, workdir):
    source = new_cluster()
    source.add_tablespace("space", workdir / "space")
    before = listing(workdir)
    result = bbpipe("diagnose", *aimed(source, workdir / "copy"), "--seconds=1", "--json")
    assert "checkpoint" in result.stderr.splitlines()[0]
    rates = [rung["bytes_per_second"] for rung in result.report["rungs"]]
    assert [bool(rate) for rate in rates] == [postgres.major >= 15, True, True, True]
    assert (listing(workdir), source.sql("TABLE pg_replication_slots")) == (before, [])


@pytest.mark.root
@pytest.mark.on_demand("rest")
def test_diagnose_stops_a_slow_step_and_blames_the_disk(primary):
    with loop_image() as image, throttled(image, 8 * MIB) as wrapper:
        result = bbpipe("diagnose", *aimed(primary, image.path), "--seconds=1", wrapper=wrapper)
        assert os.listdir(image.path) == ["lost+found"]
    assert "conclusion: the target disk" in result.stdout


@pytest.mark.root
def test_profile_writes_graphs_and_one_page(postgres, new_cluster, workdir):
    source, out = new_cluster(), workdir / "profile"
    source.pgbench_init(5)
    report = bbpipe("profile", *aimed(source, workdir / "<b>copy"), "--out", out, "--json").report
    verifybackup(postgres, workdir / "<b>copy")
    for stage in report["stages"]:
        assert stage["name"] in "".join(ElementTree.parse(out / f"{stage['name']}.svg").getroot().itertext())
    profile = json.loads((out / "write.speedscope.json").read_text())
    assert any("_start" in frame["name"] for frame in profile["shared"]["frames"])
    page = (out / "index.html").read_text()
    assert page.count("<svg") == 2 + len(report["stages"])
    assert not re.search(r"<script|<b>|src=|href=", page)


@pytest.mark.root
def test_profile_without_ptrace_gives_a_hint(primary, workdir):
    # The kernel lets nobody but root trace a process whose real and effective groups differ.
    denied = ["setpriv", f"--reuid={workdir.stat().st_uid}", "--rgid=1", "--egid=2", "--clear-groups"]
    result = bbpipe("profile", *aimed(primary, workdir / "copy"), "--out", workdir / "out", wrapper=denied, check=False)
    assert (result.returncode, "SYS_PTRACE" in result.stderr, listing(workdir)) == (1, True, {})


def findings(*options, **keywords):
    result = bbpipe("doctor", "--json", *options, check=False, **keywords)
    assert all(finding["fix"] or finding["status"] == "ok" for finding in result.report["findings"])
    return result.returncode, {finding["check"]: finding["status"] for finding in result.report["findings"]}


def test_doctor_on_a_good_host_and_on_bad_servers(new_cluster, workdir):
    source = new_cluster(settings={"max_wal_senders": 1})
    source.sql("CREATE ROLE plain LOGIN")
    code, found = findings("--path", workdir, "--all")
    assert (code, found["io_uring"], found["O_DIRECT"], listing(workdir)) == (0, "ok", "ok", {})
    assert {"geometry", "memlock", "shared memory", "MPTCP", "socket buffers", "congestion control"} < set(found)
    code, found = findings(*aimed(source, workdir))
    assert (code, found["WAL senders"], found["privileges"]) == (1, "problem", "ok")
    assert findings("--path", workdir, "--dsn", f"{source.dsn} user=plain")[1]["privileges"] == "problem"


@pytest.mark.root
def test_doctor_in_a_poor_container():
    with ramfs() as path:
        code, found = findings("--path", path, wrapper=[*with_small_shm(16 * MIB), *deny_syscall()])
    assert (code, found["io_uring"], found["O_DIRECT"], found["shared memory"]) == (0, "warning", "warning", "warning")
