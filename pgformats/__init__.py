"""PostgreSQL's formats: the wire protocol, tar, manifests, WAL, and the names and files in a data directory.

The codecs take bytes and give values, and do no I/O of their own. The package also holds the compression of archives
with bbpipe's index of them (`compression`, `frames`), the rules for which blocks of a relation file must be copied
(`changes`), and the table for whatever is held for each file (`path_map`).
"""
