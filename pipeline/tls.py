"""Moves bulk data through an OpenSSL session that another library has set up, with no Python for each record."""

import ctypes
import os
from ctypes import c_char_p, c_int, c_long, c_ulong, c_void_p
from typing import Any

from bbpipe.pipeline._native import tls_read, tls_write

_ERROR_SSL, _WANT_READ, _WANT_WRITE = 1, 2, 3
_BIO_C_SET_BUFF_SIZE, _READ_SIDE = 117, 0
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "SSL_get_fd": (c_int, c_void_p),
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
    """`library` must be the copy of OpenSSL that made the session. Its socket must not block.

    `write` and `read_into` go on for up to `seconds` while they have to wait for the socket.
    """

    def __init__(self, library: ctypes.CDLL, ssl: int) -> None:
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
        self._library = library
        self._ssl = ssl
        self.fd: int = library.SSL_get_fd(ssl)
        self._read, self._write, self._get_error = (
            ctypes.cast(function, c_void_p).value or 0
            for function in (library.SSL_read, library.SSL_write, library.SSL_get_error)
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

    def write(self, data: bytes | memoryview, seconds: float = 0) -> tuple[int, str | None]:
        """Send what the socket takes, and return as `read_into` does. The rest must be offered again as it is."""
        return self._outcome(*tls_write(self._write, self._get_error, self._ssl, data, self.fd, seconds))

    def read_into(self, view: memoryview, seconds: float = 0) -> tuple[int, str | None]:
        """Read into `view`. Return the number of bytes and, if the connection has ended, the reason."""
        return self._outcome(*tls_read(self._read, self._get_error, self._ssl, view, self.fd, seconds))

    def _outcome(self, count: int, error: int, number: int) -> tuple[int, str | None]:
        if error in (0, _WANT_READ, _WANT_WRITE):
            return count, None
        code = self._library.ERR_get_error()
        self._library.ERR_clear_error()
        if error == _ERROR_SSL:
            reason = self._library.ERR_reason_error_string(code) or b"unknown error"
            return count, f"TLS: {reason.decode()}"
        return count, os.strerror(number) if number else "it was closed"
