"""Whatever a wrapper changes from call to call takes effect, and piles up no workers, threads or memory."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from harness.archiving import bbpipe_wal, stored_names, workers_in
from harness.command import Running
from harness.s3 import ACCESS_KEY, SECRET_KEY
from harness.trees import is_running
from harness.unreliable import unreliable
from harness.waiting import wait_until


def status_of(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def stored_in(s3, place):
    return [key.rpartition("/")[2] for key in s3.keys(f"{place}/bbpipe-wal") if "marked" not in key]


def test_variable_that_differs_for_each_call_keeps_the_worker_and_its_work(backlog, s3, workdir):
    place, names, requests, workers = s3.place(), backlog.names, [], set()
    with unreliable(s3, lambda method, path: requests.append((method, path.rpartition("/")[2]))) as relay:
        for name in names:
            # The second variable does not fit into one message.
            result = backlog.push(place, name, env={**relay.env, "CALL": name, "LARGE": name * 4000})
            assert result.returncode == 0, result.stderr
            workers.update(workers_in(workdir))
    assert len(workers) == 1
    assert stored_in(s3, place) == names
    # A new session would read back what the one before had stored ahead.
    assert [name for method, name in requests if method == "GET" and name in names] == []


@pytest.mark.parametrize("change", ["keys", "directory", "argument", "place"])
def test_wrapper_that_changes_each_call_piles_up_nothing(change, backlog, s3, workdir):
    remote_place, names, workers, sizes = s3.place(), backlog.names, set(), []
    for number, name in enumerate(names):
        place, env, cwd, options = workdir / "place", s3.env, backlog.path, []
        if change == "keys":
            place, env = remote_place, {**env, "AWS_CREDENTIAL_EXPIRATION": f"2100-01-01T00:00:{number:02}Z"}
        elif change == "directory":
            (cwd := workdir / name).mkdir()
        elif change == "argument":
            options = [f"--set=archive.wait_seconds={100 + number}"]
        else:
            place = workdir / name
        result = bbpipe_wal("push", place, backlog.file(name), *options, cwd=cwd, env=env)
        assert result.returncode == 0, result.stderr
        workers.update(workers_in(workdir))
        [worker] = workers
        sizes.append(status_of(worker, "VmRSS"))
    assert sizes[-1] < 2 * sizes[2]
    # Each place that is in use keeps a session.
    most_threads = 70 if change == "place" else 20
    wait_until(lambda: status_of(worker, "Threads") <= most_threads, "the threads of earlier sessions to end", 10)


def test_new_endpoint_takes_effect_at_the_next_call(backlog, s3):
    place, (first, second, *_) = s3.place(), backlog.names
    assert backlog.push(place, first, env=s3.env).returncode == 0
    wait_until(lambda: second in stored_in(s3, place), "the work ahead")
    with unreliable(s3, lambda method, path: "403") as refusing:
        assert "AccessDenied" in backlog.push(place, second, env=refusing.env).stderr


@pytest.mark.parametrize("source", ["variable", "program", "home"])
def test_new_keys_take_effect_at_the_next_call(source, backlog, s3, workdir):
    place, names, keyless = s3.place(), backlog.hold_back(), {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    keys = json.dumps({"Version": 1, "AccessKeyId": "%s", "SecretAccessKey": SECRET_KEY})
    (workdir / "keys.sh").write_text(f'printf {shlex.quote(keys)} "$TENANT"')
    (workdir / "config").write_text(f"[default]\ncredential_process = sh {workdir}/keys.sh\n")

    def push(name, key, env):
        if source == "variable":
            env["AWS_ACCESS_KEY_ID"] = key
        elif source == "program":
            env |= {**keyless, "AWS_CONFIG_FILE": workdir / "config", "TENANT": key}
        else:
            (workdir / key / ".aws").mkdir(parents=True, exist_ok=True)
            profile = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET_KEY}\n"
            (workdir / key / ".aws/credentials").write_text(profile)
            env |= {**keyless, "HOME": workdir / key}
        return backlog.push(place, name, "--set=s3.retry_seconds=0", env=env)

    with unreliable(s3, expired_keys=["withdrawn"]) as relay:
        result = push(names[0], ACCESS_KEY, relay.env)
        assert result.returncode == 0, result.stderr
        assert push(names[1], "withdrawn", relay.env).returncode == 1
    assert stored_in(s3, place) == names[:1]


def test_calls_whose_callers_have_gone_hold_up_nothing(backlog, workdir):
    """A config that is a pipe stands for a read that never ends, as from a dead NFS server."""
    place, name, config = workdir / "place", backlog.hold_back()[0], workdir / "pipe.toml"
    os.mkfifo(config)

    def call():
        return Running("push", place, f"pg_wal/{name}", f"--config={config}", program="bbpipe-wal", cwd=backlog.path)

    def await_threads(count):
        wait_until(lambda: status_of(worker, "Threads") == count, f"{count} threads")

    assert backlog.push(place, name).returncode == 0
    [worker] = workers_in(workdir)
    threads = status_of(worker, "Threads")
    # Opening the pipe returns once the call has its turn, and reads it.
    with call() as stuck, config.open("w"):
        await_threads(threads + 1)
        with call(), call(), call():
            await_threads(threads + 4)
        await_threads(threads + 1)
        stuck.kill()

        assert backlog.push(place, name).returncode == 0
        assert not is_running(worker)
    assert stored_names(place) == [name]
