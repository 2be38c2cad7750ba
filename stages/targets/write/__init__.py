"""Writes the files of a target on this host."""
