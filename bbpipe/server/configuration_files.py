"""Asks a server where its configuration files lie, and reads them over SQL."""

import hashlib

from bbpipe.pgformats.gathered_settings import MAX_GATHERED_BYTES, ConfigurationPaths
from bbpipe.pgformats.statements import text_array
from bbpipe.pipeline.errors import RunError
from bbpipe.server.connection import Connection
from bbpipe.server.grants import may_execute_file_functions

_PATH = "($1::text[])[1]"
_CONTENT = f"SELECT pg_read_binary_file({_PATH}, 0, {MAX_GATHERED_BYTES + 1}, true)"
_NAMES = (
    "SELECT CASE WHEN isdir THEN (SELECT coalesce(string_agg(textsend(name), '/'), '') "
    f"FROM pg_ls_dir({_PATH}, true, false) AS name "
    f"WHERE NOT (pg_stat_file({_PATH} || '/' || name, true)).isdir) END FROM pg_stat_file({_PATH}, true)"
)


def configuration_paths(connection: Connection) -> ConfigurationPaths | None:
    """None if the role may not see these settings."""
    names = "'data_directory', 'config_file', 'hba_file', 'ident_file', 'hosts_file'"
    rows = connection.query(f"SELECT name, setting FROM pg_settings WHERE name IN ({names})")
    return ConfigurationPaths(**{(name or b"").decode(): value or b"" for name, value in rows}) if rows else None


class ServerConfigurationFiles:
    """Both methods raise RunError if the role may not read that path."""

    def __init__(self, connection: Connection) -> None:
        """This raises RunError if the role lacks the functions, which spares the server's log an error."""
        self._connection = connection
        if not may_execute_file_functions(connection):
            raise RunError("this role may not read the server's files")

    def read(self, path: bytes) -> bytes | None:
        return self._ask(_CONTENT, path)

    def names_in(self, folder: bytes) -> list[bytes] | None:
        names = self._ask(_NAMES, folder)
        return None if names is None else [name for name in names.split(b"/") if name]

    def _ask(self, query: str, path: bytes) -> bytes | None:
        """No manifest from the server covers these files, so the answer comes with a checksum."""
        checked = f"SELECT answer, sha256(coalesce(answer, '')) FROM ({query}) AS t (answer)"
        [[answer, digest]] = self._connection.call(checked, [text_array([path])], "could not read it")
        if digest != hashlib.sha256(answer or b"").digest():
            raise RunError("it was changed on its way from the server")
        return answer
