"""Each way of writing gives the same copy, and a fallback is said once."""

import errno
import os

import pytest

from bbpipe.pipeline.engines import Transfer, open_engine
from bbpipe.pipeline.engines.threads import ThreadEngine
from bbpipe.pipeline.files import exists
from bbpipe.pipeline.memory import private_memory
from harness.account import make_server_dir
from harness.command import bbpipe
from harness.images import fuse, loop_image, overlayfs, ramfs, tmpfs
from harness.proof import assert_restores, verifybackup
from harness.seccomp import deny_syscall


@pytest.fixture(params=["io_uring", "threads"])
def engine(request):
    return open_engine(request.param, 4, pytest.fail)


def finish(engine, *transfers):
    for transfer in transfers:
        engine.start(transfer)
    while engine.pending:
        engine.reap(0.1)


def test_engine_takes_more_than_its_depth_and_reads_to_the_end(engine, workdir):
    memory, content = private_memory(1 << 20), os.urandom(20 * 4096)
    memory[: len(content)] = content
    fd = os.open(workdir / "file", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    finish(engine, *(Transfer(True, fd, memory[at : at + 4096], at, None) for at in range(0, len(content), 4096)))
    os.ftruncate(fd, len(content) - 5)
    finish(engine, read := Transfer(False, fd, memory[1 << 19 :], 0, None))
    os.close(fd)
    assert (read.error, bytes(read.view[: read.done_bytes])) == (0, content[:-5])


@pytest.mark.root
def test_engine_continues_a_short_write_until_it_fails(engine):
    with tmpfs(64 << 10) as path, open(path / "file", "wb") as file:
        finish(engine, write := Transfer(True, file.fileno(), private_memory(1 << 20), 0, None))
    assert (write.done_bytes, write.error) == (64 << 10, errno.ENOSPC)


@pytest.mark.parametrize("most_bytes", [1000, 5000])
def test_engine_does_not_take_a_short_read_for_the_end(most_bytes, workdir):
    class Halting(ThreadEngine):
        def _queue(self, is_write, fd, view, offset, token):
            super()._queue(is_write, fd, view[:most_bytes], offset, token)

    (workdir / "file").write_bytes(content := os.urandom(30_001))
    with open(workdir / "file", "rb") as file:
        finish(Halting(4, None), read := Transfer(False, file.fileno(), private_memory(1 << 16), 0, None))
    assert (read.error, bytes(read.view[: read.done_bytes])) == (0, content)


def test_engine_reads_on_directly_in_a_file_that_has_just_grown(engine, workdir):
    (workdir / "file").write_bytes(b"a" * 100)
    collect = engine._collect

    def collect_and_grow(timeout_seconds):
        completions = collect(timeout_seconds)
        if completions and (workdir / "file").stat().st_size < 300:
            with open(workdir / "file", "ab") as file:
                file.write(b"b" * 100)
        return completions

    engine._collect, fd = collect_and_grow, os.open(workdir / "file", os.O_RDONLY | os.O_DIRECT)
    finish(engine, read := Transfer(False, fd, private_memory(8192), 0, None))
    os.close(fd)
    assert (read.error, bytes(read.view[: read.done_bytes])) == (0, b"a" * 100 + b"b" * 200)


@pytest.mark.parametrize("error", [errno.EPERM, errno.ENOSYS, errno.ENOMEM])
def test_denied_io_uring_means_threads_and_one_notice(error, postgres, primary, workdir):
    result = bbpipe("clone", primary.dsn, workdir / "copy", "--json", wrapper=deny_syscall("io_uring_setup", error))
    assert (result.report["io_engine"], result.report["direct_io"]) == ("threads", True)
    assert result.stderr.count("using threads instead") == 1
    verifybackup(postgres, workdir / "copy")


def test_demanded_engine_that_is_missing_is_an_error(primary, workdir):
    result = bbpipe(
        "clone", primary.dsn, workdir / "copy", "--set=io.engine=io_uring", wrapper=deny_syscall(), check=False
    )
    assert (result.returncode, result.stderr.count("io_uring is not available")) == (1, 1)


@pytest.mark.root
@pytest.mark.parametrize("place", [ramfs, lambda: loop_image(options="data=journal")], ids=["ramfs", "data=journal"])
def test_filesystem_without_direct_io(place, postgres, primary):
    with place() as mount:
        path = make_server_dir(getattr(mount, "path", mount) / "place")
        # Without WAL summaries, a failed clone keeps its files for the next run to compare.
        resume = f"--set=target.resume={postgres.major >= 17}".lower()
        refused = bbpipe("clone", primary.dsn, path / "copy", "--set=io.direct=on", resume, check=False)
        assert (refused.returncode, os.listdir(path)) == (1, [])
        result = bbpipe("clone", primary.dsn, path / "copy", "--json")
        assert (result.report["direct_io"], result.stderr.count("through the page cache")) == (False, 1)
        assert_restores(postgres, path / "copy", primary)


@pytest.mark.needs("fincore")
@pytest.mark.parametrize("direct", ["auto", "off"])
def test_large_files_leave_the_page_cache(direct, postgres, primary, workdir):
    from benchmark.watch import cached_bytes

    report = bbpipe("clone", primary.dsn, workdir / "copy", f"--set=io.direct={direct}", "--json").report
    assert report["direct_io"] == (direct == "auto")
    assert cached_bytes(workdir / "copy" / primary.value("SELECT pg_relation_filepath('pgbench_accounts')")) == 0
    verifybackup(postgres, workdir / "copy")


@pytest.mark.root
@pytest.mark.parametrize("place", [tmpfs, overlayfs, lambda: loop_image("xfs", sector_bytes=4096)])
def test_other_filesystems(place, postgres, primary):
    with place() as mount:
        copy = getattr(mount, "path", mount) / "copy"
        bbpipe("clone", primary.dsn, copy)
        verifybackup(postgres, copy)


@pytest.mark.root
@pytest.mark.needs("bindfs")
def test_fuse_gets_threads_for_writing_and_for_reading(postgres, primary):
    with fuse() as path:
        results = [bbpipe("clone", primary.dsn, path / "copy", "--json"), bbpipe("verify", path / "copy", "--json")]
        assert [(each.report["io_engine"], each.stderr.count("FUSE")) for each in results] == [("threads", 1)] * 2
        verifybackup(postgres, path / "copy")


def test_failed_look_up_is_not_taken_for_a_missing_file(workdir):
    (workdir / "loop").symlink_to("loop")
    assert not exists(bytes(workdir / "missing"))
    with pytest.raises(OSError, match=os.strerror(errno.ELOOP)):
        exists(bytes(workdir / "loop"))
