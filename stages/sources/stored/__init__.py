"""Stored backups, read back and checked."""
