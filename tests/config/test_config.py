"""A config reads as its author meant it, or is refused with the cause."""

import codecs
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe import UsageError, load_job
from bbpipe.config.load import convert_job, parse_quantity
from bbpipe.runner.events import encode_job
from harness.checkout import CHECKOUT
from harness.command import bbpipe

EXAMPLE = CHECKOUT / "configs/clone.toml"


def test_file_from_another_editor_reads_the_same(tmp_path):
    text = EXAMPLE.read_bytes().replace(b"\n", b"\r\n").replace(b'"fast"', b'"FAST"')
    (tmp_path / "job.toml").write_bytes(codecs.BOM_UTF8 + text)
    assert load_job(tmp_path / "job.toml") == load_job(EXAMPLE)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (EXAMPLE.read_text().encode("utf-16"), "not UTF-8"),
        (b"[source]\ntype = replication", "line 2"),
        (b"[Source]", "did you mean source?"),
        (b"dsn = 'x'", "did you mean source.dsn?"),
        (b"[source]\ncheckpiont = 'fast'", "did you mean source.checkpoint?"),
        (b"source = 1", "must be a section"),
        (b"", "source.type is missing"),
        (b"#" * (2 << 20), "larger than"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
    ],
    ids=range(9),
)
def test_bad_file_is_exit_2_with_a_report(content, said, tmp_path):
    (tmp_path / "job.toml").write_bytes(content)
    result = bbpipe("run", "--config", tmp_path / "job.toml", "--json", check=False)
    assert (result.returncode, result.report["ok"], said in result.stderr) == (2, False, True)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("io.writers=0", "from 1 to 64"),
        ("io.memory=lots", '"4MiB"'),
        ("io.write_size=1MB", "multiple of"),
        ("io.cpus.write=9999", "not available"),
        ("wal.method=copy", '"fetch", "none", "stream"'),
        ("wal.method=fetch", "only when WAL is streamed"),
        ("wal.slot=Robert'); --", "not valid"),
        ("target.compression=lz4", "does not apply"),
        ("target.owner=no such user", "not known"),
        ("target.path=s3://bucket/x", "must be a local path"),
        ('target.path="a\\u0000b"', "cannot take"),
        ("source.dsn=host=db1\xa0user=me", "non-breaking"),
        ("writers=2", "--set needs a section"),
    ],
)
def test_bad_setting_is_exit_2(setting, said, primary, workdir):
    aim = [f"--set=source.dsn={primary.dsn}", f"--set=target.path={workdir}"]
    result = bbpipe("run", "--config", EXAMPLE, *aim, "--set", setting, check=False)
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr


def test_no_archive_is_refused_where_it_would_do_nothing(primary, tmp_path):
    result = bbpipe("backup", primary.dsn, tmp_path, "--set=target.no_archive=true", check=False)
    assert (result.returncode, "does not apply" in result.stderr) == (2, True)


def test_job_reaches_the_supervisor_unchanged():
    for job in (load_job(EXAMPLE), load_job(EXAMPLE, ["s3.encryption=aes256", "wal.method=none"])):
        assert convert_job(json.loads(encode_job(job, dry_run=False))["job"]) == job


def test_every_setting_is_in_the_manual():
    manual = (EXAMPLE.parent.parent / "docs/configuration.md").read_text()
    for section, keys in msgspec.to_builtins(load_job(EXAMPLE)).items():
        table = manual.partition(f"### `[{section}]`")[2].partition("###")[0]
        assert [key for key in keys if f"`{key}`" not in table] == []


def test_set_reads_each_kind_of_value():
    settings = ["wal.slot=123", "io.writers=2", "target.standby=false", "io.cpus.write=0-3", "io.direct=off"]
    job = load_job(EXAMPLE, [*settings, 'target.tablespaces={ "/a" = "/b" }', "target.tablespaces./c.d=/e"])
    assert (job.wal.slot, job.io.writers, job.target.standby, job.io.cpus) == ("123", 2, False, {"write": "0-3"})
    assert job.target.tablespaces == {"/a": "/b", "/c.d": "/e"}


@pytest.mark.parametrize(
    ("text", "count"), [("4MiB", 4 << 20), ("4M", 4 << 20), ("1.5 gb/s", 15 * 10**8), ("8Gbit/s", 10**9), ("512", 512)]
)
def test_quantities(text, count):
    assert parse_quantity(text) == count


@given(st.sampled_from(["io.memory", "io.cpus", "source.path", "source.type", "source.timeout_seconds"]), st.text())
def test_any_value_is_taken_or_refused_in_words(name, text):
    try:
        assert load_job(EXAMPLE, [f"{name}={text}"]).target.standby
    except UsageError as error:
        assert name in error.message
