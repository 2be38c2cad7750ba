"""Azure as its documents describe it: a container's immutability policy, a hierarchical namespace, and least tokens."""

import time

import pytest

from bbpipe.config import Azure, Job, Source, Target
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.claim import Claim, put_claim, read_claim, release_claim, remove_unfinished
from bbpipe.repository.hold import live_holds
from bbpipe.repository.holding import Holding, new_hold
from bbpipe.repository.logbook import FailureEntry, Logbook
from bbpipe.repository.marker import Marker, mark, read_marker, write_marker
from bbpipe.repository.removal import remove_backup
from bbpipe.repository.stores.base import LockedError
from harness.archiving import archive_now, pushing_to, recovered
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.immutability import ImmutabilityPolicy
from harness.unreliable import unreliable

FILES = {"base.tar": b"archive", "backup_manifest": b"manifest"}


@pytest.fixture
def policy(az):
    return ImmutabilityPolicy(az)


@pytest.fixture
def open_at(monkeypatch):
    def open_at(server, location):
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        azure = Azure(endpoint=server.endpoint)
        return store_at(location, Job(Source(type="backup"), Target(type="blackhole"), azure=azure))

    return open_at


@pytest.fixture
def store(az, policy, open_at):
    with unreliable(az, policy) as immutable:
        yield open_at(immutable, az.place())


@pytest.mark.slow
def test_expiry_finishes_and_marks_no_backup_while_it_is_locked(az, policy, new_cluster, postgres, workdir):
    place = az.place()
    with unreliable(az, policy) as immutable:

        def run(*arguments, may):
            token = {"AZURE_STORAGE_SAS_TOKEN": az.sas_token(permission=may)}
            return bbpipe(*arguments, env=immutable.keyless_env | token)

        def expire():
            report = run("expire", place, "--keep=1", "--json", may="rwdl").report
            return report["removed"], report["wal"][0]["removed_segments"]

        source = new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS, start=False)
        source.start(environment=immutable.keyless_env | {"AZURE_STORAGE_SAS_TOKEN": az.sas_token(permission="rwdl")})
        for name in "12":
            archive_now(source)
            said = run("backup", source.dsn, f"{place}/{name}", "--compress=lz4", may="rwdl").stderr
            assert "marker" not in said
        source.sql("CREATE TABLE late AS SELECT generate_series(1, 100) AS n")
        archive_now(source)
        source.stop()

        policy.age(f"{place}/1/bbpipe.unfinished")
        assert expire()[0] == []
        assert "expired.unfinished" not in az.keys(f"{place}/1")

        policy.age()
        removed, segments = expire()
        assert removed == [f"{place}/1"]
        assert segments > 0
        assert az.keys(f"{place}/1") == ["expired.unfinished"]
        assert expire() == ([], 0)
        assert f"{place}/1" not in run("status", place, "--json", may="rl").stdout

        policy.age()
        expire()
        assert az.keys(f"{place}/1") == []
        run("restore", place, workdir / "copy", "--no-archive", may="rl")
        with recovered(postgres, workdir / "copy", immutable.env) as copy:
            assert copy.value("SELECT count(*) FROM late") == 100


def test_backup_from_before_the_policy_stays_whole_and_goes_in_the_end(az, policy, store):
    for name, content in FILES.items():
        az.put(store.location, name, content)
    for _ in range(2):
        with pytest.raises(LockedError):
            remove_backup(Backup.find(store), lambda: None)
        assert Backup.find(store).is_finished
    policy.age()
    assert remove_backup(Backup.find(store), lambda: None) is None
    assert az.keys(store.location) == ["expired.unfinished"]


def test_mark_that_cannot_be_taken_back_is_made_void_for_a_run(az, policy, store):
    for name, content in {**FILES, "bbpipe.kept": b""}.items():
        az.put(store.location, name, content)
    policy.age()
    assert remove_backup(Backup.find(store), lambda: "a restore needs it") == "a restore needs it"
    assert Backup.find(store).is_finished
    policy.age()
    assert remove_backup(Backup.find(store), lambda: None) is None
    assert az.keys(store.location) == []


def test_backup_that_an_earlier_release_has_marked_goes_in_the_end(az, policy, store):
    for name, content in {**FILES, "expired.unfinished": b""}.items():
        az.put(store.location, name, content)
    policy.age()
    remove_backup(Backup.find(store), lambda: None)
    assert az.keys(store.location) == []


def test_failed_backup_keeps_its_claim_and_goes_after_one_period(az, policy, store):
    put_claim(store, claim := Claim.of_this_process())
    for name in ("base.tar", "pg_wal.tar", "16384.tar"):
        store.put_part(name, store.start_upload(name), 1, b"data")
    with pytest.raises(LockedError):
        remove_unfinished(store)
    assert read_claim(store) == claim
    policy.age()
    remove_unfinished(store)
    assert az.keys(store.location, uncommitted=True) == []


def test_hold_and_claim_end_though_their_files_stay(store):
    holding = Holding(store, new_hold("a restore", backups=None))
    for _ in range(2):
        holding.write()
        holding.write()
        assert [hold.backups for hold in live_holds(store) if hold.process] == [None]
        holding.release()
        assert not any(hold.process for hold in live_holds(store))
    put_claim(backup := store.child("1"), Claim.of_this_process())
    release_claim(backup)
    assert read_claim(backup) is None


def test_marker_and_logbook_take_new_states(store):
    mark(store)
    for text in ("first", "second"):
        write_marker(store, Marker(copied_from=[text]))
        assert read_marker(store).copied_from == [text]
        entry = FailureEntry(ended_seconds=time.time(), host="db1", exit_code=1, error=text, follows_seconds=0)
        Logbook(store).add_failure(entry)
        assert Logbook(store).last_failure() == entry


def test_write_whose_answer_is_lost_counts_and_another_is_refused(az, policy, open_at):
    seen = set()

    def choose(method, path):
        is_first = method == "PUT" and path not in seen
        seen.add(path)
        return policy(method, path) or ("lose answer" if is_first else None)

    with unreliable(az, choose) as immutable:
        store = open_at(immutable, az.place())
        store.put("backup_manifest", b"ours")
        with pytest.raises(LockedError):
            store.put("backup_manifest", b"our")
        upload = store.start_upload("base.tar")
        store.complete_upload("base.tar", upload, [store.put_part("base.tar", upload, 1, b"data")], 4)
        assert store.get("base.tar") == b"data"


def test_folder_of_a_hierarchical_namespace_is_no_file_and_goes_once_it_is_empty(az, open_at):
    store = open_at(az, place := az.place())
    az.blob(place, "1").upload_blob(b"", metadata={"hdi_isfolder": "true"})
    az.put(place, "1/base.tar", b"archive")
    az.put(place, "2", b"")
    assert list(store.items()) == ["2"]
    [folder] = store.folders()
    folder.remove_if_empty()
    assert az.keys(place) == ["1", "1/base.tar", "2"]
    folder.remove(["base.tar"])
    for each in (folder, store.child("2")):
        each.remove_if_empty()
    assert az.keys(place) == ["2"]
