"""What bbpipe needs of libpq beyond psycopg's wrapping of it."""

import ctypes
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from psycopg import pq
from psycopg.pq.abc import PGconn

_VERBOSE = 2
# Where Debian, Red Hat and others, in that order, keep OpenSSL's certificates and pg_service.conf.
_OPENSSL_DIRECTORIES = ("/usr/lib/ssl", "/etc/pki/tls", "/etc/ssl")
_SERVICE_DIRECTORIES = ("/etc/postgresql-common", "/etc/sysconfig/pgsql", "/etc/postgresql", "/etc")


@cache
def loaded_libpq() -> ctypes.CDLL:
    """Return the copy of libpq that psycopg has loaded. Raises LookupError if it cannot be identified."""
    paths = set(re.findall(rb"/.*/libpq[-.][^/\n]*$", Path("/proc/self/maps").read_bytes(), re.MULTILINE))
    if len(paths) == 1:
        with suppress(OSError):
            return ctypes.CDLL(os.fsdecode(paths.pop()), os.RTLD_NOLOAD)
    raise LookupError("the libpq in use cannot be identified")


def ask_for_error_codes(pgconn: PGconn) -> None:
    """Have the message of a refused login include its SQLSTATE, which libpq gives in no other way."""
    # Without the codes, a refusal still shows in the server's words, with a more general hint.
    with suppress(LookupError, OSError):
        loaded_libpq().PQsetErrorVerbosity(ctypes.c_void_p(pgconn.pgconn_ptr), _VERBOSE)


def use_system_files() -> None:
    """Let psycopg's bundled libpq find this system's trusted CAs (for sslrootcert=system) and its service file.

    That library was built on another system, and looks for both in directories that exist only there.
    """
    if pq.__impl__ != "binary":
        return
    if directory := next(filter(os.path.isdir, _OPENSSL_DIRECTORIES), None):
        os.environ.setdefault("SSL_CERT_FILE", f"{directory}/cert.pem")
        os.environ.setdefault("SSL_CERT_DIR", f"{directory}/certs")
    if directory := next((each for each in _SERVICE_DIRECTORIES if os.path.exists(f"{each}/pg_service.conf")), None):
        os.environ.setdefault("PGSYSCONFDIR", directory)


def default_options(service: str | None) -> dict[str, str]:
    """What libpq takes from the service, the environment and its own defaults, where an option is not given."""
    before = os.environ.get("PGSERVICE")
    # Short of connecting, libpq looks up only the service that this variable names.
    if service is not None:
        os.environ["PGSERVICE"] = service
    try:
        return {each.keyword.decode(): os.fsdecode(each.val) for each in pq.Conninfo.get_defaults() if each.val}
    finally:
        if before is None:
            os.environ.pop("PGSERVICE", None)
        else:
            os.environ["PGSERVICE"] = before
