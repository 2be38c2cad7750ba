"""Stores a tar backup in a remote store."""
