"""A host with no private key backs up and archives, and another host recovers from that."""

import base64
import re
import subprocess
import sys

import pytest

from harness.account import give_to_server
from harness.archiving import archive_now, pushing_to, recovered
from harness.checkout import CHECKOUT
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.marks import mark, marks_in, restore
from harness.proof import settings_in

MARKER = "the-lemur-sleeps-at-noon"
PAGE = (CHECKOUT / "docs/encryption.md").read_text()


def download(server, place, home):
    for name in server.keys(place):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(server.get(place, name))


def recover_by_the_docs(postgres, place, key, moment, home):
    """With age, bbpipe-unpack, zstd, tar and PostgreSQL's own programs."""

    def here(text):
        # Isolated and without site-packages, the short program can get nothing from bbpipe.
        text = text.replace("bbpipe-unpack", f"{sys.executable} -IS {CHECKOUT}/bbpipe/formats/pages/unpack.py")
        return re.sub(r"/backups/db1/bbpipe-wal/\d+", str(archive), text).replace("/safe/identity.txt", str(key.path))

    [archive] = (place / "bbpipe-wal").iterdir()
    script, setting = (re.findall(f"```{kind}\n(.*?)```", PAGE, re.DOTALL)[-1] for kind in ("sh", "ini"))
    for name in "012":
        (home / name).mkdir(parents=True)
        (home / name / "backup").symlink_to(place / name)
        env = {"PATH": f"{postgres.bindir}:/usr/bin:/bin"}
        subprocess.run(["bash", "-eo", "pipefail", "-c", here(script)], cwd=home / name, env=env, check=True)
    combined = home / "combined"
    chain = [home / name / "pgdata" for name in "012"]
    subprocess.run([postgres.bin("pg_combinebackup"), "-N", "-o", combined, *chain], check=True)
    with (combined / "postgresql.auto.conf").open("a") as settings:
        settings.write(f"{here(setting)}recovery_target_time = '{moment}'\nrecovery_target_action = promote\n")
    (combined / "recovery.signal").touch()
    give_to_server(combined)
    return combined


@pytest.mark.pg(17)
@pytest.mark.parametrize("store", ["az", "s3"])
def test_chain_and_wal_are_recovered_by_bbpipe_and_by_standard_tools(
    store, request, postgres, new_cluster, key, workdir
):
    server = request.getfixturevalue(store)
    place, marks = server.place(), []
    source = new_cluster(settings=pushing_to(place, key.encrypt_to), initdb_args=SMALL_SEGMENTS, start=False)
    source.start(environment=server.env)
    source.sql("CREATE TABLE marks (number int); CREATE TABLE secrets (secret text)")
    source.sql(f"ALTER SYSTEM SET cluster_name = '{MARKER}'")
    for number in range(5):
        source.sql("INSERT INTO secrets SELECT %s FROM generate_series(1, 3000)", [MARKER])
        source.sql(
            "SELECT pg_create_restore_point(%s), pg_logical_emit_message(false, 'x', %s)", [MARKER, MARKER * 50_000]
        )
        marks.append(mark(source, number))
        if number < 3:
            options = [key.encrypt_to, "--compress=pages", "--incremental-from=latest"]
            bbpipe("backup", source.dsn, f"{place}/{number}", *options, env=server.env)
    archive_now(source)
    rows = bbpipe("list", place, "--json", env=server.env).report
    assert [(row["parent"], row["doubt"]) for row in rows] == [(None, None), (f"{place}/0", None), (f"{place}/1", None)]
    assert bbpipe("list", place, "--wal", "--json", env=server.env).report[0]["windows"]
    expired = bbpipe("expire", place, "--keep=1", "--json", env=server.env).report
    assert (expired["removed"], expired["wal"][0]["removed_segments"] > 0) == ([], True)
    source.stop()

    restore(place, workdir, key.identity, f"--target-time={marks[3].time}", env=server.env)
    settings = str(settings_in(workdir / "copy"))
    assert str(key.path) in settings and not re.search("AGE-SECRET|AccountKey|throwaway-secret", settings)
    download(server, place, workdir / "fetched")
    assert len(list(workdir.glob("fetched/*/base.tar.pages.age"))) == 3
    give_to_server(workdir / "fetched")
    by_hand = recover_by_the_docs(postgres, workdir / "fetched", key, marks[3].time, workdir / "by hand")
    for datadir, env in ((workdir / "copy", server.env), (by_hand, None)):
        with recovered(postgres, datadir, env) as copy:
            assert marks_in(copy) == [0, 1, 2, 3]
            assert copy.value("SELECT count(*) FROM secrets WHERE secret = current_setting('cluster_name')") == 12_000

    for path in filter(lambda path: path.is_file(), (workdir / "fetched").rglob("*")):
        assert MARKER.encode() not in readable_forms(path.read_bytes()), path


def readable_forms(data):
    """The bytes, and all that they hold in base64, to any depth."""
    found = [data]
    for run in re.findall(rb"(?:[\w+/]{64}\n)*[\w+/]{16,}", data[:1_000_000]):
        text = run.replace(b"\n", b"").replace(b"_", b"/")
        found.append(readable_forms(base64.b64decode(text[: len(text) // 4 * 4])))
    return b"\n".join(found)
