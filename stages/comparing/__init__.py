"""Finds the pages in which a server differs from the chain that an incremental backup builds on."""
