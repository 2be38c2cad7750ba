"""What a run shows on a terminal, in a log and as JSON."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress

from harness.command import bbpipe, program_path
from harness.proof import verifybackup

SLOW = "--set=source.max_rate=30MB/s"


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


def test_output_has_timestamps_and_the_destination_unless_it_is_quiet(primary, workdir):
    lines = bbpipe("backup", primary.dsn, workdir / "a", "--compress=lz4", "--max-rate=1GB/s").stderr.splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ bbpipe: ", line) for line in lines)
    assert lines[-1].endswith(f"written to {workdir}/a")
    assert bbpipe("verify", workdir, "--quiet").stderr == ""
