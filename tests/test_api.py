"""The Python API runs jobs as the command does."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import bbpipe as api
from harness.proof import verifybackup
from harness.trees import listing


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
