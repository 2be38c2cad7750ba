"""Stored backups: where they lie, what they are, which builds on which, and which may go."""
