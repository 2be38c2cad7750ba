"""profile shows where each stage's time goes."""

import json
import re
from xml.etree import ElementTree

import pytest

from harness.checkout import CHECKOUT
from harness.command import bbpipe
from harness.proof import verifybackup
from harness.trees import listing

EXAMPLE = CHECKOUT / "configs/clone.toml"


def aimed(source, path):
    return ["-c", EXAMPLE, f"--set=source.dsn={source.dsn}", f"--set=target.path={path}"]


@pytest.mark.slow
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
