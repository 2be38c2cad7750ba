"""Gathers the configuration that a server keeps outside its data directory, as on Debian, for its copy."""

import os

from bbpipe.config.kind import JobKind
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.gathered_settings import ConfigurationPaths, Gathering
from bbpipe.pgformats.settings import ConfigurationFiles
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import read_if_present
from bbpipe.plan.base import Plan
from bbpipe.server.configuration_files import ServerConfigurationFiles, configuration_paths
from bbpipe.server.connection import Connection

_HINT = 'copy it yourself, or see "Configuration outside the data directory" in docs/backups.md'


def takes_outside_config(plan: Plan) -> bool:
    """A standby that is refreshed keeps its own, and nothing can be added to an archive that the server compresses."""
    source, kind = plan.job.source, plan.job.kind
    return source.outside_config and (kind is JobKind.CLONE or (kind is JobKind.BACKUP and not source.compression))


def gather_outside_config(plan: Plan, connection: Connection) -> dict[bytes, bytes]:
    """The files to put into the copy. There are none if all of the configuration is in the data directory."""
    if not (paths := configuration_paths(connection)):
        plan.choices.append("configuration: only the data directory's, since the role lacks pg_read_all_settings")
        return {}
    is_elsewhere = os.path.dirname(paths.config_file) != os.path.normpath(paths.data_directory)
    try:
        gathering = Gathering(paths, _files_to_read(connection, paths, plan.pgdata))
    except (RunError, FormatError, OSError) as error:
        # Any other file that the copy lacks is named once its postgresql.conf has been read.
        if is_elsewhere:
            plan.warn(f"the configuration in {shown(paths.config_file)} is not copied: {error}", _HINT)
        return {}
    if not gathering.outside:
        return {}
    plan.choices.append(f"configuration: gathered from {', '.join(map(os.fsdecode, gathering.outside))}")
    if not is_elsewhere:
        plan.notice(
            f"the copy's configuration files will hold what the source reads from {shown(gathering.outside[0])}"
        )
    for path in dict.fromkeys(gathering.list_files):
        plan.warn(
            f"the source's rules for logins name the file {shown(path)}, which is not gathered", "copy it yourself"
        )
    return gathering.contents


def _files_to_read(connection: Connection, paths: ConfigurationPaths, pgdata: str | None) -> ConfigurationFiles:
    # If the server has another name for the directory, as in a container, its other paths mean nothing here.
    if pgdata and os.path.realpath(os.fsencode(pgdata)) == os.path.realpath(paths.data_directory):
        return _HostFiles()
    return ServerConfigurationFiles(connection)


class _HostFiles:
    """A file that cannot be read raises OSError, so that it is not taken for an absent one."""

    def read(self, path: bytes) -> bytes | None:
        return read_if_present(path)

    def names_in(self, folder: bytes) -> list[bytes] | None:
        try:
            with os.scandir(folder) as entries:
                return [entry.name for entry in entries if not entry.is_dir()]
        except FileNotFoundError:
            return None
