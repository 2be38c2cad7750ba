"""Encrypted backups restore with an identity, with nothing less, and only if every object is as it was written."""

import json
import shutil
import subprocess

import pytest

from bbpipe.formats.age.header import STORED_CHUNK_BYTES, parse_header
from harness.account import scratch_dir
from harness.breaks import kept_paths
from harness.command import Running, bbpipe
from harness.proof import assert_restores, verifybackup
from harness.trees import contents
from harness.waiting import wait_until

NO_IDENTITY = 4


@pytest.fixture(scope="module")
def originals(primary, key):
    with scratch_dir() as home:
        for name in ("one", "two"):
            bbpipe("backup", primary.dsn, home / name, "--compress=lz4", key.encrypt_to)
        yield home


@pytest.fixture
def backup(originals, workdir):
    """A copy that a test may change."""
    return shutil.copytree(originals / "one", workdir / "place/one")


def refusal(code, *args, **how):
    result = bbpipe(*args, check=False, **how)
    assert result.returncode == code, result.stderr
    return result.stderr


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        ["--set=source.compression=gzip"],
        ["--connections=3"],
        ["--compress=gzip", "--set=wal.method=fetch"],
        ["--local", "--compress=zstd", "--set=io.readers=3"],
    ],
    ids=lambda options: options[0],
)
def test_every_source_is_encrypted_for_each_recipient(options, postgres, primary, keys, workdir):
    bbpipe("backup", primary.socket_dsn, workdir / "backup", keys[0].encrypt_to, keys[1].encrypt_to, *options)
    assert {each.name for each in (workdir / "backup").iterdir() if each.suffix != ".age"} == {"backup_manifest"}
    [archive] = (workdir / "backup").glob("base.tar*")
    (workdir / archive.stem).write_bytes(keys[0].decrypt(archive.read_bytes()))
    assert b"global/pg_control" in subprocess.check_output(["tar", "-tf", workdir / archive.stem])
    bbpipe("restore", workdir / "backup", workdir / "copy", keys[2].identity, keys[1].identity, "--set=io.readers=3")
    assert_restores(postgres, workdir / "copy", primary)


def test_stdout_is_one_age_file(postgres, primary, key, workdir):
    data = bbpipe("backup", primary.dsn, "-", "--compress=pages", key.encrypt_to).stdout_bytes
    assert "no identity was given" in refusal(NO_IDENTITY, "restore", "-", workdir / "copy", input=data)
    assert "cut short" in refusal(3, "verify", "-", key.identity, input=data[:-1])
    bbpipe("restore", "-", workdir / "copy", key.identity, input=key.encrypt(key.decrypt(data)))
    assert_restores(postgres, workdir / "copy", primary)


def test_readable_manifest_has_no_checksum_and_no_pointer_to_the_map(originals, key):
    readable = json.loads((originals / "one/backup_manifest").read_bytes())["Files"]
    whole = json.loads(key.decrypt((originals / "one/backup_manifest.age").read_bytes()))["Files"]
    for files, has_them in ((readable, False), (whole, True)):
        assert (
            any("Checksum" in each for each in files)
            == ("checksum" in files[-1]["Path"].partition('"map":')[2])
            == has_them
        )


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def chunk_at(data, number):
    return parse_header(data).length + number * STORED_CHUNK_BYTES


def reordered(data):
    first, second, third = (chunk_at(data, number) for number in (5, 6, 7))
    return data[:first] + data[second:third] + data[first:second] + data[third:]


CHANGES = {
    "data": ("base.tar.lz4.age", lambda data, other: flip(data, len(data) // 2)),
    "stanza": ("base.tar.lz4.age", lambda data, other: flip(data, 90)),
    "cut at a chunk": ("pg_wal.tar.age", lambda data, other: data[: chunk_at(data, 100)]),
    "emptied": ("pg_wal.tar.age", lambda data, other: b""),
    "reordered": ("base.tar.lz4.age", lambda data, other: reordered(data)),
    "another backup's": ("pg_wal.tar.age", lambda data, other: (other / "two/pg_wal.tar.age").read_bytes()),
    "another object": ("pg_wal.tar.age", lambda data, other: (other / "one/base.tar.lz4.age").read_bytes()),
    "manifest": ("backup_manifest.age", lambda data, other: flip(data, 5000)),
    "another manifest": ("backup_manifest.age", lambda data, other: (other / "two/backup_manifest.age").read_bytes()),
    "missing manifest": ("backup_manifest.age", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_object_is_damage_and_is_named(change, backup, originals, key, workdir):
    name, edit = CHANGES[change]
    data = (backup / name).read_bytes()
    (backup / name).unlink()
    if edit:
        (backup / name).write_bytes(edit(data, originals))
    assert name in refusal(3, "restore", backup, workdir / "copy", key.identity)
    assert name in refusal(3, "verify", backup, key.identity)
    assert not (workdir / "copy/global/pg_control").exists()


def test_objects_of_two_backups_are_damage_without_any_manifest(backup, originals, key, workdir):
    shutil.copy(originals / "two/pg_wal.tar.age", backup)
    for manifest in backup.glob("backup_manifest*"):
        manifest.unlink()
    assert "pg_wal.tar.age are of different backups" in refusal(3, "restore", backup, workdir / "copy", key.identity)


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda backup, other: (backup / "backup_manifest.age").write_bytes(b""), "backup_manifest.age has 0 bytes"),
        (lambda backup, other: shutil.copy(other / "pg_wal.tar.age", backup), "pg_wal.tar.age"),
        (lambda backup, other: (backup / "backup_manifest").unlink(), "lacks its readable backup_manifest"),
    ],
    ids=["cut", "swapped", "lost"],
)
def test_copy_without_an_identity_refuses_what_shows_to_be_damaged(change, finding, backup, originals, workdir):
    change(backup, originals / "two")
    assert finding in refusal(3, "copy", backup.parent, workdir / "second")


def test_missing_and_wrong_identities_are_found_before_anything_is_written(backup, keys, workdir):
    (workdir / "empty").touch()
    (workdir / "public").write_text(keys[0].recipient)
    (workdir / "wide").write_text(keys[0].secret, "utf-16")
    causes = {"absent": "cannot read", "empty": "holds no identity", "public": "line 1", "wide": "not UTF-8"}
    cases = {f"--identity={workdir / name}": cause for name, cause in causes.items()}
    for option, cause in {**cases, "-v": "no identity was given", keys[1].identity: keys[0].recipient[:16]}.items():
        assert cause in refusal(NO_IDENTITY, "restore", backup.parent, workdir / "copy", option)
        assert not (workdir / "copy").exists()
    (workdir / "windows").write_text(f"{keys[1].path.read_text()}{keys[0].secret}", "utf-8-sig", newline="\r\n")
    (workdir / "job.toml").write_text('[encryption]\nidentity = "/dev/stdin"')
    bbpipe("verify", backup.parent, "-c", workdir / "job.toml", input=(workdir / "windows").read_bytes())


def test_private_key_in_the_wrong_place_is_not_shown(primary, backup, key, workdir):
    for args in (
        ["backup", primary.dsn, workdir / "new", f"--encrypt-to={key.secret}"],
        ["verify", backup, f"--identity={key.secret}"],
        ["list", backup, key.secret],
    ):
        result = bbpipe(*args, "--json", check=False)
        assert (result.returncode, key.secret[16:] in result.stdout + result.stderr) == (2, False), result.stderr


def test_plain_text_is_written_only_on_request(primary, backup, key, workdir):
    assert "--allow-plain" in refusal(2, "backup", primary.dsn, backup.parent / "plain")
    assert "copy would not be" in refusal(2, "copy", backup, workdir / "plain", key.identity)
    setting = f'--set=encryption.recipients=["{key.recipient}"]'
    assert "cannot be encrypted" in refusal(2, "clone", primary.dsn, workdir / "plain", setting)
    for unset in ("--encrypt-to=", "--set=encryption.recipients=", f"--set=encryption.recipient={key.recipient}"):
        assert "recipient" in refusal(2, "backup", primary.dsn, workdir / "other/plain", unset)
    assert not [*workdir.glob("**/plain")]
    bbpipe("copy", backup, backup.parent / "plain", key.identity, "--allow-plain", "--compress=lz4")
    assert [each["encrypted"] for each in bbpipe("list", backup.parent, "--json").report] in (
        [True, False],
        [False, True],
    )


def test_plain_text_is_refused_in_a_series_of_nested_folders(primary, originals, workdir):
    shutil.copytree(originals / "one", workdir / "place/20200101T000000Z/base")
    assert "--allow-plain" in refusal(2, "backup", primary.dsn, workdir / "place/{time}/base")


@pytest.mark.slow
@pytest.mark.pg(17)
def test_chain_stays_encrypted_and_outlives_a_readable_manifest(postgres, new_cluster, key, workdir):
    source, full = new_cluster(settings={"summarize_wal": "on"}), workdir / "place/full"
    bbpipe("backup", source.dsn, full, "--compress=lz4", key.encrypt_to)
    source.sql("CREATE TABLE later AS SELECT 1")
    assert "--allow-plain" in refusal(2, "backup", source.dsn, workdir / "elsewhere/next", f"--incremental-from={full}")
    bbpipe("backup", source.dsn, workdir / "place/next", "--compress=lz4", f"--incremental-from={full}", key.encrypt_to)
    (full / "backup_manifest").unlink()
    bbpipe("restore", full.parent, workdir / "copy", key.identity)
    assert_restores(postgres, workdir / "copy", source)
    (full / "backup_manifest.age").unlink()
    assert "has no sound backup_manifest" in refusal(3, "restore", full.parent, workdir / "other", key.identity)


def test_doctor_tries_an_identity_against_a_place(backup, keys, workdir):
    def finding(key):
        result = bbpipe("doctor", f"--path={workdir}", f"--place={backup.parent}", key.identity, "--json", check=False)
        return result.returncode, [each["status"] for each in result.report["findings"] if each["check"] == "identity"]

    assert (finding(keys[0]), finding(keys[1])) == ((0, ["ok"]), (1, ["problem"]))


def test_objects_that_age_has_encrypted_anew_restore(postgres, backup, keys, workdir):
    for path in backup.glob("*.age"):
        path.write_bytes(keys[1].encrypt(keys[0].decrypt(path.read_bytes())))
    bbpipe("restore", backup, workdir / "copy", keys[1].identity)
    verifybackup(postgres, workdir / "copy")


def test_resumed_and_delta_restores_read_only_what_they_lack(postgres, primary, backup, key, workdir):
    copy, stored_bytes = workdir / "copy", sum(each.stat().st_size for each in backup.iterdir())
    with Running("restore", backup, copy, key.identity, "--set=source.max_rate=3MB/s") as running:
        wait_until(lambda: kept_paths(copy), "a file to be kept")
        running.kill()
    assert bbpipe("restore", backup, copy, key.identity, "--json").report["kept_files"]
    whole = contents(copy / "base")
    (copy / primary.path_of("pgbench_tellers")).write_bytes(bytes(8192))
    report = bbpipe("restore", backup, copy, key.identity, "--delta", "--json").report
    assert report["received_bytes"] < stored_bytes - (backup / "base.tar.lz4.age").stat().st_size / 2
    assert contents(copy / "base") == whole
    assert_restores(postgres, copy, primary)


def test_salvage_goes_on_after_a_changed_chunk(primary, key, workdir):
    bbpipe("backup", primary.dsn, workdir / "backup", key.encrypt_to)
    data = (archive := workdir / "backup/base.tar.age").read_bytes()
    archive.write_bytes(flip(data, len(data) // 2))
    assert archive.name in refusal(3, "restore", archive.parent, workdir / "copy", key.identity, "--salvage")
    last = primary.path_of("pgbench_tellers")
    assert len([*(workdir / "copy").rglob("*")]) > 900 and (workdir / "copy" / last).exists()


@pytest.mark.parametrize("store", ["s3", "az"])
@pytest.mark.slow
def test_each_numbered_object_is_an_age_file_that_knows_its_place(store, request, postgres, primary, key, workdir):
    server = request.getfixturevalue(store)
    place, limits = server.place(), ["--set=s3.max_parts=2", "--set=azure.max_blocks=2"]
    bbpipe("backup", primary.dsn, place, key.encrypt_to, "--connections=2", *limits, env=server.env)
    objects = {name: server.get(place, name) for name in server.keys(place) if name.startswith("base")}
    whole = b"".join(map(key.decrypt, objects.values()))
    assert b"global/pg_control" in subprocess.check_output(["tar", "-t"], input=whole)
    bbpipe("restore", place, workdir / "copy", key.identity, env=server.env)
    assert_restores(postgres, workdir / "copy", primary)

    _, first, second, *_, last = objects
    server.put(place, first, objects[second])
    assert f"{first}: it was written as {second}" in refusal(3, "verify", place, key.identity, env=server.env)
    server.put(place, first, objects[first])
    server.delete(place, last)
    assert f"{last} is missing" in refusal(3, "verify", place, key.identity, env=server.env)
