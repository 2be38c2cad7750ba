"""Gathers and judges the evidence that a server descends from a copy. docs/lineage.md gives the reasoning."""
