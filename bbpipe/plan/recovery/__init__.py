"""Plans a restore that goes on in the archived WAL: its timeline, its backup, where it stops, and its settings."""
