"""Gets single files and pages out of stored backups, without restoring them."""
