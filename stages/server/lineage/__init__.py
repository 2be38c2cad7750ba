"""Who a backup is, and whether a server descends from it. docs/lineage.md gives the reasoning."""
