"""pg_upgrade, after which a new cluster writes into the place of the old one."""

import subprocess

from harness.account import as_server_account
from harness.postgres import Postgres, installations
from histories import oracle
from histories.server import DATA, PREPARED, Moment, Server, create_cluster, drop_templates
from histories.steps.archiving import archive_wal, set_archive_command
from histories.steps.copies import COPIES, backup_on_latest
from histories.steps.recoveries import check_plain_restore
from histories.steps.writes import add_rows, end_prepared
from histories.world import Count, World


def _can_upgrade(world: World) -> bool:
    """Within one version, pg_upgrade refuses tablespaces."""
    return world.archive.is_pushed and not (world.has_tablespace or world.broken_clone or world.former_backups)


@COPIES.step(weight=4, when=_can_upgrade)
def upgrade(world: World) -> None:
    """To the next version that is installed, or else to the same one."""
    while PREPARED in world.primary.rows:
        end_prepared(world)
    old = world.primary
    _add_templates(old)
    archive_wal(world)
    for server in filter(None, (world.standby, world.fed_standby, world.snapshot)):
        server.remove()
    world.standby = world.fed_standby = world.snapshot = None
    old.stop()

    newer = [each for each in installations() if each.major > world.postgres.major]
    world.postgres = newer[-1] if newer else world.postgres
    world.say(f"upgrade {old.name} to PostgreSQL {world.postgres.major}")
    world.primary = _upgraded(world, old, world.postgres)
    old.remove()
    world.former_backups, world.backups = world.backups, []
    set_archive_command(world, world.primary)
    world.primary.start()
    drop_templates(world.primary.cluster)

    add_rows(world)
    archive_wal(world)
    if world.chance(0.6):
        check_plain_restore(world)
    backup_on_latest(world)
    world.tally[Count.UPGRADES] += 1


def _add_templates(server: Server) -> None:
    """pg_upgrade needs the databases that the histories do without."""
    strategy = "STRATEGY file_copy" if server.cluster.postgres.major >= 15 else ""
    server.execute(f"CREATE DATABASE template0 TEMPLATE postgres ALLOW_CONNECTIONS false {strategy}")
    server.execute(f"CREATE DATABASE template1 TEMPLATE postgres IS_TEMPLATE true {strategy}")
    server.cluster.sql(f"DROP TABLE {', '.join(server.tables)}", dbname="template1")
    server.advance()


def _upgraded(world: World, old: Server, postgres: Postgres) -> Server:
    folder = world.new_folder("server")
    create_cluster(postgres, folder, checksums=old.has_checksums).close()
    new = world.new_server(folder, [Moment(old.rows)], has_checksums=old.has_checksums, copied_at=0)
    command = [
        *as_server_account(),
        str(postgres.bin("pg_upgrade")),
        "--username=postgres",
        *(["--no-sync"] if postgres.major >= 15 else []),
        f"--socketdir={folder}",
        f"--old-bindir={old.cluster.postgres.bindir}",
        f"--old-datadir={old.cluster.datadir}",
        f"--new-bindir={postgres.bindir}",
        f"--new-datadir={folder / DATA}",
    ]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=oracle.COMMAND_SECONDS)
    if result.returncode:
        raise RuntimeError(f"pg_upgrade failed:\n{result.stdout}{result.stderr}")
    return new
