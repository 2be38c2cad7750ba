"""PostgreSQL's formats: the wire protocol, tar, manifests, WAL, and the names and files in a data directory.

The codecs take bytes and give values, and do no I/O of their own.
"""
