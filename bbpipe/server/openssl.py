"""Reaches the OpenSSL session inside a libpq connection.

A process may hold two copies of OpenSSL, and a session works only with the one that made it. So every function
is looked up through the very libpq that psycopg loaded.
"""

from ctypes import c_void_p

from psycopg.pq.abc import PGconn

from bbpipe.pipeline.tls import TlsSession
from bbpipe.server.libpq import loaded_libpq


def find_session(pgconn: PGconn) -> TlsSession | None:
    """Return the connection's TLS session, or None if it is not encrypted.

    Raises LookupError, with the reason, if the session cannot be taken over.
    """
    library = loaded_libpq()
    try:
        connection = c_void_p(pgconn.pgconn_ptr)
        if library.PQgssEncInUse(connection):
            raise LookupError("the connection has GSS encryption")
        if not pgconn.ssl_in_use:
            return None
        library.PQsslStruct.restype = c_void_p
        if ssl := library.PQsslStruct(connection, b"OpenSSL"):
            return TlsSession(library, ssl)
    except (OSError, AttributeError):
        pass
    raise LookupError("libpq's TLS library is not an OpenSSL that can be reached")
