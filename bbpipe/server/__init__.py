"""Talking to a PostgreSQL server: connections, commands, replication slots, WAL summaries and proof of descent."""
