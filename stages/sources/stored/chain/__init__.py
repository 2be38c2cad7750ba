"""Makes one cluster out of a chain of backups, by laying the newer backups' pages over each file as it passes."""
