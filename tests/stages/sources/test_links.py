"""No source copies what a stray link leads to, and no setting hides a link that leads to data."""

import os

import pytest

from bbpipe.pgformats.backup_warnings import SkippedNames
from bbpipe.pgformats.wire import ServerReport
from harness.account import give_to_server, make_server_dir
from harness.command import bbpipe
from harness.proof import assert_restores
from harness.trees import listing

NO_WARNINGS = {"client_min_messages": "error"}


@pytest.mark.pg(14)
def test_every_source_leaves_out_what_a_stray_link_leads_to(postgres, new_cluster, workdir):
    source = new_cluster(settings={"autovacuum": "off", **NO_WARNINGS})
    source.add_tablespace("space", workdir / "space")
    source.sql("CREATE TABLE t TABLESPACE space AS SELECT 1")
    (outside := make_server_dir(workdir / "outside")).joinpath("secret").write_text("x")
    for name in ("log", "extension/inner"):
        (source.datadir / name).mkdir(parents=True)
        (source.datadir / name / "kept").write_text("x")
    give_to_server(source.datadir)
    in_tablespace = os.path.dirname(source.path_of("t"))
    for name in ("backups", 'log" é', "extension/log", "base/1/stray", f"{in_tablespace}/stray"):
        (source.datadir / name).symlink_to(outside)
    (source.datadir / "server.key").symlink_to(outside / "secret")
    trees = {}
    for kind in ("replication", "local", "sql"):
        options = [f"--set=source.type={kind}", f"-T{workdir}/space={workdir}/{kind}/space"]
        assert "backups" in bbpipe("clone", source.dsn, workdir / kind / "data", *options).stderr
        trees[kind] = {path for path in listing(workdir / kind) if "0000000" not in path}
    assert trees["sql"] == trees["replication"]
    assert trees["local"] == trees["replication"]
    assert {"data/log/kept", "data/extension/inner/kept"} <= trees["sql"]
    assert_restores(postgres, workdir / "sql/data", source)


def test_links_that_cannot_be_looked_for_are_refused_until_accepted(new_cluster, workdir):
    source = new_cluster(settings={"max_wal_senders": 1})
    bbpipe("clone", source.dsn, workdir / "plain", "--connections=2")
    make_server_dir(source.datadir / "extension")
    refused = bbpipe("clone", source.dsn, workdir / "copy", "--connections=2", check=False)
    assert refused.returncode == 1
    assert "--accept unchecked-links" in refused.stderr
    bbpipe("clone", source.dsn, workdir / "copy", "--connections=2", "--accept=unchecked-links")
    assert (workdir / "copy/extension").is_dir()


def test_server_that_withholds_warnings_cannot_hide_a_link_to_data(new_cluster, workdir):
    source = new_cluster(settings=NO_WARNINGS, start=False)
    (source.datadir / "base/1").symlink_to((source.datadir / "base/1").rename(workdir / "other disk"))
    refused = bbpipe("clone", source.start().dsn, workdir / "copy", check=False)
    assert refused.returncode == 1
    assert "would lack the data" in refused.stderr


@pytest.mark.parametrize(
    "wording", ["überspringe besondere Datei »{}«", "ignore le fichier spécial « {} »", '特殊ファイル"{}"をスキップ']
)
def test_skipped_name_is_found_in_any_language(wording):
    message = wording.format("./a/log é")
    report = ServerReport(
        is_error=False, severity="", sqlstate="01000", message=message, detail=None, hint=None, routine="sendDir"
    )
    skipped, names = SkippedNames([report]), [b"a", b"log", "log é".encode()]
    assert skipped.among(b"a/", names) == {"log é".encode()}
    assert skipped.among(b"", names) == set()
