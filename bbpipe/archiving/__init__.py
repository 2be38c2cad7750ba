"""The two archivers, which put a server's WAL into a place, and the way back. `repository/wal/` is what they store."""
