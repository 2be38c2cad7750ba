"""Processes, rings and I/O engines. Nothing here knows about PostgreSQL."""
