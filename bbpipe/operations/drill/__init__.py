"""Restores a backup, recovers it in a sandbox, checks it, and records how that went."""
