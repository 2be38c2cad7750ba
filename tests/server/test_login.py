"""A connection takes from the system and the environment what libpq's own would."""

import subprocess

import pytest

from harness.command import bbpipe, plain_run
from harness.images import with_file
from harness.proof import primary_conninfo

LOCAL, FETCH = ["--set=source.type=local"], ["--set=wal.method=fetch"]


@pytest.mark.root
def test_system_certificates_are_those_of_the_system(new_cluster, workdir):
    source = new_cluster()
    certificates = source.enable_tls()
    (trusted := workdir / "certs").mkdir()
    (trusted / "ca.pem").write_bytes(certificates.ca.read_bytes())
    subprocess.run(["openssl", "rehash", trusted], check=True)
    arguments = ["clone", f"{source.dsn} sslrootcert=system", workdir / "copy", "--dry-run"]
    unset = ["env", "-uSSL_CERT_FILE", "-uSSL_CERT_DIR"]
    bbpipe(*arguments, wrapper=[*unset, *with_file("/etc/ssl/certs", trusted)])
    refused = bbpipe(*arguments, wrapper=unset, check=False)
    assert (refused.returncode, "hint: check sslmode, sslrootcert" in refused.stderr) == (1, True), refused.stderr


def test_database_comes_from_the_environment_or_the_service(new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE DATABASE app")
    source.set_hba("host app all all trust", "host replication all all trust")
    (services := workdir / "services").write_text("[db]\ndbname=app\n")
    ways = [
        (source.dsn, {"PGDATABASE": "app"}),
        (f"{source.dsn} service=db", {"PGDATABASE": "absent"}),
        (source.dsn, {"PGSERVICE": "db"}),
        (f"{source.dsn} dbname=app", {"PGDATABASE": "absent"}),
    ]
    for dsn, env in ways:
        bbpipe(*plain_run(dsn, workdir / "copy", *LOCAL, "--dry-run"), env={"PGSERVICEFILE": services, **env})
    assert "pg_hba.conf" in bbpipe(*plain_run(source.dsn, workdir / "copy", *LOCAL), check=False).stderr
    bbpipe("clone", source.dsn, workdir / "copy", "--standby", "--set=io.sync=off", env={"PGDATABASE": "app"})
    assert primary_conninfo(workdir / "copy")["dbname"] == "app"
