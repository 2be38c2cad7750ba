"""The WAL archive of a place. docs/architecture.md gives its layout, and docs/archive.md what it promises."""
