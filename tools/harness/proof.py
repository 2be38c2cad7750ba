"""What it takes for a copy to count."""

import shutil
import subprocess
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from bbpipe.pgconf.files import DirectoryFiles
from bbpipe.pgformats.settings import read_configuration
from harness.account import give_to_server
from harness.checkout import CHECKOUT
from harness.cluster import Cluster
from harness.postgres import Postgres
from harness.waiting import wait_until


def verifybackup(postgres: Postgres, copy_dir: Path, *options: str) -> None:
    command = [str(postgres.bin("pg_verifybackup")), *options, str(copy_dir)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, f"pg_verifybackup refuses {copy_dir}:\n{result.stderr[:800]}"


def verify_tars(postgres: Postgres, backup_dir: Path) -> None:
    """pg_verifybackup reads a tar backup from 18 on, and its WAL too from 19 on."""
    if postgres.major >= 18:
        verifybackup(postgres, backup_dir, *([] if postgres.major >= 19 else ["--no-parse-wal"]))


def settings_in(datadir: Path) -> dict[str, str]:
    """What a data directory's configuration files set, with all that they include."""
    configuration = read_configuration(DirectoryFiles(bytes(datadir)))
    return {setting.name: setting.value for setting in configuration.settings}


def amcheck(cluster: Cluster) -> None:
    """Checks every table and index. A standby must have the amcheck extension from its primary."""
    install = [] if cluster.value("SELECT pg_is_in_recovery()") else ["--install-missing"]
    cluster.run("pg_amcheck", "--all", "--heapallindexed", *install)


def assert_restores(postgres: Postgres, copy_dir: Path, source: Cluster | str, *, check_indexes: bool = False) -> None:
    """pg_verifybackup accepts the copy, a server starts on it, and its rows match. This changes the copy.

    `source` is an idle server, or its digest at the time of the copy. A standby catches up first.
    """
    verifybackup(postgres, copy_dir)
    is_standby = (copy_dir / "standby.signal").exists()
    with Cluster.adopt(postgres, copy_dir) as copy:
        if not is_standby:
            wait_until(lambda: not copy.value("SELECT pg_is_in_recovery()"), "recovery to end")
        elif isinstance(source, Cluster):
            copy.wait_for_catchup(source)
        expected = source if isinstance(source, str) else source.digest()
        assert copy.digest() == expected, f"the rows in {copy_dir} differ from the source's"
        if check_indexes:
            if is_standby:
                copy.promote()
            amcheck(copy)


def assert_sound(postgres: Postgres, copy_dir: Path, source: Cluster, *verify_options: str) -> None:
    """The copy's dump equals the idle source's, and its indexes, visibility maps and page checksums are right."""
    verifybackup(postgres, copy_dir, *verify_options)
    with Cluster.adopt(postgres, copy_dir) as copy:
        if (copy_dir / "standby.signal").exists():
            copy.wait_for_catchup(source)
            copy.promote()
        wait_until(lambda: not copy.value("SELECT pg_is_in_recovery()"), "recovery to end")
        is_same = copy.dump() == source.dump()
        assert is_same, f"the dump of {copy_dir} differs from the source's"
        amcheck(copy)
        copy.sql("CREATE EXTENSION IF NOT EXISTS pg_visibility")
        for check in ("pg_check_visible", "pg_check_frozen"):
            assert not copy.sql(f"SELECT relname FROM pg_class, {check}(oid) WHERE relkind IN ('r', 't')")
        copy.stop()
        copy.run("pg_checksums", "--check", "-D", copy_dir)


def combine_with_postgresql(postgres: Postgres, home: Path, *names: str) -> Path:
    """Restores a chain of uncompressed tar backups with tar and pg_combinebackup alone."""
    folders = [_unpacked(home / name, home / f"{name}.unpacked") for name in names]
    subprocess.run([postgres.bin("pg_combinebackup"), "-N", "-o", home / "combined", *folders], check=True)
    give_to_server(home / "combined")
    (home / "combined").chmod(0o700)
    return home / "combined"


def combine_by_hand(postgres: Postgres, home: Path, *names: str) -> Path:
    """The same with tar and the program that stands alone, which any version's chain can be restored with."""
    folders = [_unpacked(home / name, home / f"{name}.by-hand") for name in names]
    for folder in folders:
        verifybackup(postgres, folder)
    subprocess.run(["python3", "-IS", CHECKOUT / "bbpipe/formats/pages/unpack.py", "--combine", *folders], check=True)
    give_to_server(folders[-1])
    folders[-1].chmod(0o700)
    return folders[-1]


def _unpacked(backup: Path, folder: Path) -> Path:
    (folder / "pg_wal").mkdir(parents=True)
    for archive in backup.glob("*.tar"):
        subprocess.run(["tar", "-xf", archive, "-C", folder / archive.stem.removeprefix("base")], check=True)
    shutil.copy(backup / "backup_manifest", folder)
    return folder


def primary_conninfo(copy: Path) -> dict[str, object]:
    lines = (copy / "postgresql.auto.conf").read_text().splitlines()
    setting = [line for line in lines if line.startswith("primary_conninfo")][-1]
    options = conninfo_to_dict(setting.partition(" = ")[2][1:-1].replace("''", "'"))
    return {name: value for name, value in options.items() if name != "passfile"}
