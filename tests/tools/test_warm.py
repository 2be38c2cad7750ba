"""A command that is forked from a warm parent does what an ordinary start does."""

import socket
import subprocess

import pytest

from harness.command import bbpipe
from harness.warm import WARM_STARTS, Parent


@pytest.fixture
def forked(monkeypatch, tmp_path):
    """The commands that parents have been given, from a state in which none has run yet."""
    commands, run = [], Parent.run

    def noting_run(parent, request, *rest):
        commands.append(request["command"][1:])
        return run(parent, request, *rest)

    monkeypatch.setattr(Parent, "run", noting_run)
    monkeypatch.setattr(WARM_STARTS, "is_allowed", True)
    monkeypatch.setattr(WARM_STARTS, "_marks", tmp_path)
    return commands


def test_second_command_of_a_kind_is_forked_and_answers_as_the_first(forked, workdir):
    (workdir / "job.toml").write_text("nonsense = 1")
    first, second = (bbpipe("run", "--config=job.toml", "--json", cwd=workdir, check=False) for _ in range(2))
    assert forked == [["run", "--config=job.toml", "--json"]]
    assert (first.returncode, first.stdout) == (second.returncode, second.stdout)
    assert "nonsense" in second.stderr


def test_what_may_matter_to_an_interpreters_start_is_never_forked(forked):
    for _ in range(2):
        bbpipe("--version", env={"TZ": "Asia/Tokyo"})
        bbpipe("--version", wrapper=["env"])
    assert forked == []


def test_forked_command_that_hangs_is_killed_and_the_next_one_runs(forked, workdir):
    def clone(dsn, **how):
        return bbpipe("clone", dsn, workdir / "copy", check=False, **how)

    clone("=")
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(subprocess.TimeoutExpired):
        clone(f"host=127.0.0.1 port={silent.getsockname()[1]}", timeout_seconds=0.3)
    assert clone("=").returncode == 2
    assert len(forked) == 2
