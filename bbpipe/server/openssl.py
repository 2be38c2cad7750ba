"""Reaches the OpenSSL session inside a libpq connection.

A process may hold two copies of OpenSSL, and a session works only with the one that made it. So every function
is looked up through the very libpq that psycopg loaded.
"""

import ctypes
import os
from ctypes import c_char_p, c_int, c_long, c_ulong, c_void_p
from typing import Any

from psycopg.pq.abc import PGconn

from bbpipe.pipeline._native import tls_read
from bbpipe.server.libpq import loaded_libpq

_ERROR_SSL, _WANT_READ, _WANT_WRITE = 1, 2, 3
_BIO_C_SET_BUFF_SIZE, _READ_SIDE = 117, 0
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "SSL_write": (c_int, c_void_p, c_char_p, c_int),
    "SSL_get_rbio": (c_void_p, c_void_p),
    "SSL_set0_rbio": (None, c_void_p, c_void_p),
    "BIO_f_buffer": (c_void_p,),
    "BIO_new": (c_void_p, c_void_p),
    "BIO_up_ref": (c_int, c_void_p),
    "BIO_push": (c_void_p, c_void_p, c_void_p),
    "BIO_int_ctrl": (c_long, c_void_p, c_int, c_long, c_int),
    "ERR_get_error": (c_ulong,),
    "ERR_clear_error": (None,),
    "ERR_reason_error_string": (c_char_p, c_ulong),
}


class TlsSession:
    def __init__(self, library: ctypes.CDLL, ssl: int) -> None:
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
        self._library = library
        self._ssl = ssl
        self._read, self._get_error = (
            ctypes.cast(function, c_void_p).value or 0 for function in (library.SSL_read, library.SSL_get_error)
        )

    def buffer_input(self, size_bytes: int) -> None:
        """Buffer the session's input. Otherwise OpenSSL makes two system calls for each record of 8 or 16 KiB."""
        library = self._library
        buffer = library.BIO_new(library.BIO_f_buffer())
        if not buffer or library.BIO_int_ctrl(buffer, _BIO_C_SET_BUFF_SIZE, size_bytes, _READ_SIDE) != 1:
            raise MemoryError
        transport = library.SSL_get_rbio(self._ssl)
        library.BIO_up_ref(transport)
        library.SSL_set0_rbio(self._ssl, buffer)
        library.BIO_push(buffer, transport)
        library.ERR_clear_error()

    def write(self, data: bytes) -> int:
        """Send all of `data`, and give its size. 0 means that the same bytes must be offered again."""
        count: int = self._library.SSL_write(self._ssl, data, len(data))
        self._library.ERR_clear_error()
        return max(0, count)

    def read_into(self, view: memoryview) -> tuple[int, str | None]:
        """Read into `view`. Return the number of bytes and, if the connection has ended, the reason."""
        count, error, number = tls_read(self._read, self._get_error, self._ssl, view)
        if error in (0, _WANT_READ, _WANT_WRITE):
            return count, None
        if error == _ERROR_SSL:
            reason = self._library.ERR_reason_error_string(self._library.ERR_get_error()) or b"unknown error"
            return count, f"TLS: {reason.decode()}"
        return count, os.strerror(number) if number else "it was closed"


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
