"""The WAL archive of a place. docs/formats.md gives its layout, and docs/archive.md what it promises."""
