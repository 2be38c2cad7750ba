"""Finds what in a copy's configuration may keep it from starting, and bbpipe cannot mend.

Only paths are ever quoted: a command or a connection string may hold a password.
"""

import os
from collections.abc import Iterable, Iterator, Mapping

from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.hosts import HOSTS_PATH, hosts_lines
from bbpipe.pgformats.settings import CONF_PATH, Configuration, is_outside, is_true
from bbpipe.pipeline.errors import Problem

_TLS_FILES = {"ssl_cert_file": "server.crt", "ssl_key_file": "server.key", "ssl_ca_file": "", "ssl_crl_file": ""}
_DEBIAN_CERTIFICATE = (b"/etc/ssl/certs/ssl-cert-snakeoil.pem", b"/etc/ssl/private/ssl-cert-snakeoil.key")


def missing_files(configuration: Configuration) -> Iterator[Problem]:
    """Yield a problem for the files that a server needs and the copy lacks."""
    named, for_hosts = {"hba_file": "pg_hba.conf", "ident_file": "pg_ident.conf"}, []
    if is_true(configuration.value("ssl")):
        if is_true(configuration.value("ssl_sni")):
            named["hosts_file"] = HOSTS_PATH.decode()
            lines = hosts_lines(configuration)
            for_hosts = [text for line in lines if not line.is_include for text in line.paths.values()]
        # Once pg_hosts.conf has a line, the server ignores the settings for certificates.
        if not for_hosts:
            named |= _TLS_FILES
    values = [*(configuration.value(name, default) for name, default in named.items()), *for_hosts]
    needed = [CONF_PATH, *(configuration.locate(value) for value in values if value)]
    inside = [path for path in needed if not is_outside(path)] + [each.path for each in configuration.unread]
    if absent := [path for path in inside if not configuration.has_file(path)]:
        yield Problem(
            f"the copy lacks {_listed(absent)}, which the source keeps outside its data directory or behind a link, "
            "so a server may not start on it",
            "copy them yourself (on Debian, from /etc/postgresql), or let the role read them, as docs/backups.md "
            'says under "Configuration outside the data directory"',
        )
    outside = [path for path in needed if is_outside(path) and not _is_hosts_own(path, configuration)]
    if outside := outside + [each.path for each in configuration.outside]:
        yield Problem(
            f"the configuration names {_listed(outside)}, outside the data directory, which the copy does not hold",
            "beside its source the copy shares them, and elsewhere it may not start; copy them, and name the copies",
        )


def _is_hosts_own(path: bytes, configuration: Configuration) -> bool:
    """Every Debian host makes itself a certificate under the same name, so a backup need not hold the source's."""
    is_in_archive = configuration.home is None
    return path in _DEBIAN_CERTIFICATE and (is_in_archive or os.path.exists(_DEBIAN_CERTIFICATE[0]))


def lacking_upstream(configuration: Configuration, asked: Mapping[str, str]) -> Problem | None:
    """The problem of a standby that has nowhere to get WAL from, as far as its data directory shows."""
    if any(name in asked or configuration.value(name) for name in ("primary_conninfo", "restore_command")):
        return None
    return Problem(
        "the directory will start as a standby, but its files name no server to follow",
        "set primary_conninfo; --standby does that",
    )


def unlinked_tablespaces(configuration: Configuration, directory: bytes) -> Iterator[Problem]:
    """Yield a problem if pg_tblspc has folders in place of links, as after a copy with scp, which follows links."""
    with os.scandir(os.path.join(directory, b"pg_tblspc")) as entries:
        folders = [entry.path for entry in entries if entry.name.isdigit() and entry.is_dir(follow_symlinks=False)]
    if folders and not is_true(configuration.value("allow_in_place_tablespaces")):
        yield Problem(
            f"the copy has a folder where a tablespace's link belongs, so a server may not start: {_listed(folders)}",
            "move the folder elsewhere and link to it, or set allow_in_place_tablespaces = on",
        )


def _listed(paths: Iterable[bytes]) -> str:
    return ", ".join(map(shown, dict.fromkeys(paths)))
