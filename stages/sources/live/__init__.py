"""A backup that is read file by file from a running server, inside one backup session."""
