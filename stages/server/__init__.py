"""Talking to a PostgreSQL server: connecting, its commands, and the ways to read a backup from it."""
