"""Reads a running server's files over ordinary connections, with nothing installed on its host."""
