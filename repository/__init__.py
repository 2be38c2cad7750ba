"""Stored backups: the stores that hold them, what each one is, which builds on which, and which may be expired."""
