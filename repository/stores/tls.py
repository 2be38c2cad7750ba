"""A remote store's private certificate authority."""

import ssl

from bbpipe.pipeline.errors import UsageError


def trusted_by(ca_file: str | None, section: str) -> str | None:
    """Return the file, once it is seen to hold certificates. A client would take a bad one for a network error."""
    if ca_file is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
        except OSError as error:
            message = f"cannot use {section}.ca_file {ca_file}: {error.strerror}"
            raise UsageError(message, "name a file with the authority's certificate, in PEM form") from None
    return ca_file
