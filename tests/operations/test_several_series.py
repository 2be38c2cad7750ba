"""What is asked of one series takes nothing that another needs, and merges count as what they are."""

import os

import pytest

from harness.archiving import archive_now, stored_names
from harness.command import bbpipe
from harness.nights import Nights
from histories.clock import find_libfaketime

LATEST = "--incremental-from=latest"


def back_up(server, path, *options):
    return bbpipe("backup", server.dsn, path, "--json", *options).report["path"]


def job(path, server, folder, rule):
    source = f'[source]\ntype = "replication"\ndsn = "{server.dsn}"\n'
    path.write_text(f'{source}[target]\ntype = "tar"\npath = "{folder}/{{time}}"\n[retention]\n{rule}\n')
    return f"--config={path}"


@pytest.mark.sampled
@pytest.mark.parametrize("how", ["folder", "config"])
def test_expire_of_one_series_keeps_the_parents_of_another_and_removes_unused_wal(how, server, place, workdir):
    first = archive_now(server)
    oldest, parent = (back_up(server, f"{place}/full/{{time}}") for _ in range(2))
    child = back_up(server, f"{place}/more/{{time}}", f"--incremental-from={parent}")
    back_up(server, f"{place}/full/{{time}}")
    config = job(workdir / "full.toml", server, place / "full", "keep = 1")
    report = bbpipe("expire", *([config] if how == "config" else [place / "full", "--keep=1"]), "--json").report
    assert report["removed"] == [oldest]
    assert len(report["kept"]) == 2
    assert first not in stored_names(place)
    bbpipe("verify", child)


def test_remove_sees_a_child_anywhere_in_the_folder_that_it_was_given(primary, place):
    parent = back_up(primary, f"{place}/full/{{time}}")
    result = bbpipe("backup", primary.dsn, f"{place}/more/{{time}}", f"--incremental-from={parent}")
    assert "`expire` there cannot see this backup" in result.stderr
    back_up(primary, f"{place}/full/{{time}}")
    assert "builds on it" in bbpipe("remove", place, f"full/{os.path.basename(parent)}", check=False).stderr


@pytest.mark.slow
@pytest.mark.skipif(not find_libfaketime(), reason="needs libfaketime")
def test_rules_of_one_series_outlast_those_of_another(server, place, workdir):
    nightly = job(workdir / "nightly.toml", server, place, "keep_days = 7")
    monthly = job(workdir / "monthly.toml", server, place / "monthly", "keep_monthly = 12")
    nights = Nights(server, place)
    for day in ("2037-01-31", "2037-02-28", "2037-03-31"):
        nights.go_to(day)
        nights.write()
        for config in (monthly, nightly):
            nights.run("run", config)
            assert nights.run("expire", config, "--json").report["warnings"] == []
    assert "--keep-monthly 12, so that rule still holds" in nights.run("expire", place, "--keep=1").stderr
    assert len(list(place.glob("monthly/2*"))) == 3
    assert len(list(place.glob("2*"))) == 1


def test_two_merges_of_one_chain_count_once(primary, place):
    for name, options in (("1", []), ("2", []), ("3", [LATEST])):
        back_up(primary, place / name, *options)
    bbpipe("merge", place / "3")
    bbpipe("merge", place / "3", f"--to={place}/3-zstd", "--compress=zstd")
    assert bbpipe("expire", place, "--keep=3", "--json").report["removed"] == []


def test_damaged_merge_or_parent_is_named_and_is_no_dead_end(primary, place):
    back_up(primary, place / "1")
    back_up(primary, place / "2", LATEST)
    bbpipe("merge", place)
    os.truncate(place / "2-merged/base.tar", 1 << 20)
    result = bbpipe("merge", place, check=False)
    assert result.returncode == 3
    assert "bbpipe remove" in result.stderr
    assert bbpipe("backup", primary.dsn, place / "3", LATEST, "--json").report["parent"] == str(place / "2")
    bbpipe("remove", place / "2-merged")
    assert bbpipe("merge", place / "2", "--json").report["merged"]

    manifest = place / "1/backup_manifest"
    manifest.write_bytes(manifest.read_bytes().replace(b"PG_VERSION", b"PG_VERSIOM", 1))
    assert bbpipe("merge", place / "3", check=False).returncode == 3


def test_series_behind_a_link_is_expired_when_it_is_named(server, place, workdir):
    archive_now(server)
    (workdir / "disk").mkdir()
    (place / "linked").symlink_to(workdir / "disk")
    older, _ = (back_up(server, f"{place}/linked/{name}") for name in "12")
    assert bbpipe("expire", place / "linked", "--keep=1", "--json").report["removed"] == [older]
