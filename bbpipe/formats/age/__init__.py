"""The age format, version 1, with X25519 recipients. Only `header` can be used without loading `cryptography`."""
