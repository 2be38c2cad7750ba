"""A copy from one tar backup to another checks the WAL that the backup was taken with."""

import tarfile

from harness.command import bbpipe


def test_copy_of_a_backup_whose_wal_is_damaged_or_lost_fails(primary, workdir):
    backup, copy = workdir / "backup", workdir / "copy"
    start_lsn = bbpipe("backup", primary.dsn, backup, "--json").report["start_lsn"]
    with tarfile.open(backup / "pg_wal.tar") as archive:
        segment = min((each for each in archive if each.size > 1 << 20), key=lambda each: each.name)
    with (backup / "pg_wal.tar").open("r+b") as file:
        file.seek(segment.offset_data + int(start_lsn.partition("/")[2], 16) % segment.size + 20)
        file.write(b"spoiled")

    damaged = bbpipe("copy", backup, copy, check=False)
    assert damaged.returncode == 3
    assert f"WAL segment {segment.name} is damaged" in damaged.stderr

    (backup / "pg_wal.tar").unlink()
    lost = bbpipe("copy", backup, copy, check=False)
    assert lost.returncode == 3
    assert f"WAL segment {segment.name} is missing" in lost.stderr
    assert not (copy / "backup_manifest").exists()

    assert "has lost WAL" in bbpipe("copy", backup, copy, "--set=wal.method=none").stderr
