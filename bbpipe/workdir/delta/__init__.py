"""What a delta needs to know of a directory, and does to it, beside comparing its pages (see docs/delta.md)."""
