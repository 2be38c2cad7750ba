"""Codecs for PostgreSQL's formats. They take bytes and give values, and do no I/O."""
