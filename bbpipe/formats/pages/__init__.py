"""The `pages` compression: it regroups the tuples of PostgreSQL's pages into columns, and then uses zstd.

docs/pages.md specifies it. The loops are in pgformats/native/.
"""
