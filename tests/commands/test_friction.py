"""The command line meets a tired person halfway."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from bbpipe.cli import make_parser
from bbpipe.config.load import convert_job, with_settings
from bbpipe.repository.series import as_literal, with_time
from bbpipe.runner.advice import advice
from harness.checkout import CHECKOUT
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe, program_path
from harness.proof import assert_restores
from harness.relay import Message, Relay
from harness.trees import listing


def test_nightly_jobs_file_serves_the_other_commands(postgres, primary, place, workdir):
    text = (CHECKOUT / "configs/nightly.toml").read_text()
    text = re.sub(r"(?m)^dsn = .*", f'dsn = "{primary.dsn}"', text).replace("/backups/db1", str(place))
    (config := workdir / "nightly.toml").write_text(text)
    bbpipe("run", "-c", config)
    config.write_text(text.replace("[target]", 'max_rate = "32KiB/s"\n[io]\ncpus = { compress = "0" }\n[target]'))
    for command in (["status"], ["verify"], ["verify", place], ["list"], ["expire", "--keep=1"]):
        bbpipe(*command, "--config", config, timeout_seconds=60)
    bbpipe("restore", "-c", config, workdir / "copy")
    assert_restores(postgres, workdir / "copy", primary)
    bbpipe("restore", place, "-c", config, workdir / "named", "--dry-run")
    assert bbpipe("clone", primary.dsn, workdir / "clone", "-c", config, "--dry-run", "--json").report["parent"] is None
    assert bbpipe("restore", workdir / "lone", check=False).returncode == 2


def test_restore_does_not_take_the_nightly_jobs_word_that_wal_may_be_missing(primary, place, workdir):
    job = f'[source]\ntype = "replication"\ndsn = "{primary.dsn}"\n[target]\ntype = "tar"\npath = "{place}/{{time}}"\n'
    (config := workdir / "nightly.toml").write_text(job + 'compression = "lz4"\n[wal]\nmethod = "none"\n')
    bbpipe("run", "-c", config)
    assert bbpipe("verify", "-c", config, check=False).returncode == 3


def test_dry_run_finds_what_the_run_would(new_cluster, place, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    source.add_tablespace("space", workdir / "space")
    bbpipe("backup", source.dsn, place / "a", "--compress=lz4")
    before = listing(place)

    def finding(*command):
        result = bbpipe(*command, "--dry-run", "--quiet", check=False)
        return result.returncode, result.stderr

    for command in (["clone", source.dsn], ["clone", source.dsn, "--connections=2"], ["restore", place]):
        code, said = finding(*command, place / "copy")
        assert (code, f'send tablespace "{workdir}/space" elsewhere with --tablespace' in said) == (1, True)
    assert finding("restore", place, place / "copy", "--tablespace-dir", place / "spaces") == (0, "")
    assert "single tablespace" in finding("backup", source.dsn, "-")[1]
    code, said = finding("backup", source.dsn, source.datadir / "backups/{time}")
    assert (code, "inside the data directory" in said) == (2, True)
    code, said = finding("backup", source.dsn, place / "{date}")
    assert (code, "write {time}" in said) == (2, True)
    said = finding("restore", place, place / "copy", "--standby", "--tablespace-dir", place / "spaces")[1]
    assert "names no server for it to follow" in said and "give --primary-conninfo" in said
    assert listing(place) == before

    bbpipe("restore", place, workdir / "old", "--tablespace-dir", workdir / "spaces")
    assert "name no server to follow" in finding("refresh", source.dsn, workdir / "old", "--delta")[1]


@pytest.mark.parametrize("path", ["/a/{date}/{time}", "/{{time}}/{ Time }", "/{{{now}}}/{other}", "/{date:%Y}"])
def test_any_path_can_be_written_literally(path):
    assert with_time(as_literal(path), 0) == path


def test_output_has_timestamps_and_the_destination_unless_it_is_quiet(primary, workdir):
    lines = bbpipe("backup", primary.dsn, workdir / "a", "--compress=lz4", "--max-rate=1GB/s").stderr.splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ bbpipe: ", line) for line in lines)
    assert lines[-1].endswith(f"written to {workdir}/a")
    assert bbpipe("verify", workdir, "--quiet").stderr == ""


def test_hint_names_a_flag_or_a_setting_as_the_user_did(primary, workdir):
    command = ["backup", primary.dsn, workdir / "a"]
    assert '--compress is "rar"' in bbpipe(*command, "--compress=rar", check=False).stderr
    assert 'target.compression is "rar"' in bbpipe(*command, "--set=target.compression=rar", check=False).stderr
    assert "--max-rate has a value" in bbpipe(*command, "--max-rate=fast", check=False).stderr


def on_terminal(*args, answer):
    """Runs bbpipe on a terminal of its own, and types `answer` at a prompt."""
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", program_path(), *args], stdin=theirs, stdout=theirs, stderr=theirs
    ) as run:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
                if screen.endswith(b"Password: "):
                    os.write(ours, answer + b"\n")
    os.close(ours)
    return run.returncode, screen.decode()


def test_password_is_asked_for_and_a_wrong_one_is_not_blamed_on_pg_hba_conf(new_cluster, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    source.sql("SET password_encryption = 'scram-sha-256'; ALTER ROLE postgres PASSWORD 'sesame'")
    source.enable_tls()
    source.set_hba("hostssl replication all 127.0.0.1/32 scram-sha-256", "hostssl all all 127.0.0.1/32 scram-sha-256")
    code, screen = on_terminal("backup", source.dsn, workdir / "a", answer=b"sesame")
    assert (code, "error" in screen, "sesame" in screen) == (0, False, False)
    assert on_terminal("doctor", "--dsn", source.dsn, answer=b"sesame")[0] == 0
    assert "Password:" not in on_terminal("backup", source.dsn, workdir / "b", "-w", answer=b"")[1]
    for command in (["backup", source.dsn, workdir / "b"], ["doctor", "--dsn", source.dsn]):
        code, screen = on_terminal(*command, answer=b"wrong")
        assert (code, screen.count("password authentication failed"), "pg_hba" in screen) == (1, 1, False)


def test_doctor_counts_truly_and_keeps_to_what_matters(new_cluster):
    source = new_cluster(settings={"max_wal_senders": 7, "max_replication_slots": 5}, initdb_args=SMALL_SEGMENTS)
    source.make_standby().wait_for_catchup(source)
    source.sql("SELECT pg_create_physical_replication_slot('taken')")
    findings = {
        each["check"]: each["detail"] for each in bbpipe("doctor", "--dsn", source.dsn, "--json").report["findings"]
    }
    assert (findings["WAL senders"], findings["replication slots"]) == ("6 of 7 free", "4 of 5 free")
    assert findings.keys() - {"incrementals"} == {"shared memory", "privileges", "WAL senders", "replication slots"}


@pytest.mark.pg(15)
def test_diagnose_takes_a_dsn_and_blames_the_servers_gzip(primary):
    said = bbpipe("diagnose", primary.dsn, "--seconds=1", "--set=source.compression=gzip:9").stdout
    assert ("the server's compression is the limit" in said, "its disks" in said) == (True, False)


@pytest.mark.parametrize(
    ("bottleneck", "settings", "said", "unsaid"),
    [
        ("upload", "", "target.compression", "disks"),
        ("upload", "target.compression=lz4", "io.memory", "compress"),
        ("upload", "source.compression=zstd", "io.memory", "compress"),
        ("server", "source.compression=gzip", "leave out source.compression", "--connections"),
        ("server", "", "--connections 8", "crc32c"),
        ("server", "source.type=sql", "raise source.connections", "--connections 8"),
        ("network", "source.compression=lz4 source.mptcp=prefer", "full", "source."),
        ("compress", "target.compression=lz4", "io.compressors", "costs less"),
        ("parse", "source.manifest_checksums=sha256", "crc32c", "compression"),
        ("data directory", "source.type=local source.incremental_from=latest", "read_size", "incremental"),
    ],
)
def test_advice_suggests_only_what_the_job_does_not_do(bottleneck, settings, said, unsaid):
    words = f"source.type=replication source.mptcp=off target.type=tar target.path=s3://b/p {settings}".split()
    text = advice(bottleneck, convert_job(with_settings({}, words)), None)
    assert (said in text, unsaid in text) == (True, False), text


def test_newer_server_gets_a_clear_message(primary, workdir):
    def as_version_19(message):
        is_version = message.kind == b"S" and message.body.startswith(b"server_version\0")
        return Message(b"S", b"server_version\x0019.1\0") if is_version else message

    with Relay(primary.port, rewrite_message=as_version_19) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", check=False)
    assert (result.returncode, listing(workdir)) == (1, {})
    assert "PostgreSQL 19, which is newer than this bbpipe" in result.stderr


def test_only_the_table_of_versions_compares_one_with_a_number():
    folders = ("bbpipe", "stages", "repository", "pgformats", "pipeline")
    modules = [path for folder in folders for path in (CHECKOUT / folder).rglob("*.py")]
    assert [path for path in modules if re.search(r"major *[<>=]=? *1\d\b", path.read_text())] == []
    assert len(modules) > 100


def test_help_fits_80_columns():
    parser = make_parser()
    [commands] = (action.choices for action in parser._actions if isinstance(action.choices, dict))
    texts = [each.format_help() for each in (parser, *commands.values())]
    texts.append(bbpipe("--help", program="bbpipe-basebackup").stdout)
    texts += [bbpipe(*words, "--help", program="bbpipe-wal").stdout for words in ([], ["push"], ["fetch"])]
    assert [line for text in texts for line in text.splitlines() if len(line) > 80] == []
    assert len(texts) > 15


def test_place_is_taken_from_a_config_only_where_it_is_plainly_the_jobs_own(workdir):
    def refusal(path, *options):
        (workdir / "job.toml").write_text(
            f'source.type = "local"\ntarget = {{ type = "tar", path = "{workdir}/{path}" }}'
        )
        result = bbpipe("expire", "--config", workdir / "job.toml", "--keep=1", *options, check=False)
        assert result.returncode == 2
        return result.stderr

    assert "may share" in refusal("db1-{time}")
    assert "may share" in refusal("{time}/db1")
    assert "does not say which backups" in refusal("{time}", "--set=target.path=/other/{time}")


def test_restore_into_the_running_sources_directory_is_refused(primary, place):
    bbpipe("backup", primary.dsn, place / "a", "--compress=lz4")
    result = bbpipe("restore", place, primary.datadir / "rescue", "--dry-run", check=False)
    assert (result.returncode, "is inside the data directory" in result.stderr) == (2, True)


def test_doctor_sees_that_the_backups_and_the_wal_go_to_different_places(server, place):
    def checks(path):
        job = ["--set=source.type=replication", "--set=target.type=tar", f"--set=target.path={path}/{{time}}"]
        report = bbpipe("doctor", "--dsn", server.dsn, *job, "--json", check=False).report
        return {finding["check"]: finding["status"] for finding in report["findings"]}

    assert "place" not in checks(place)
    assert checks(f"{place}2")["place"] == "problem"
