"""BASE_BACKUP over a replication connection: `receive` takes the bytes, and `parse` makes files of them."""
