"""The configuration that a copy inherits: reading its files, amending postgresql.auto.conf, and finding hazards."""
