"""The configuration that a copy inherits from its source: what is missing, what is mended, and what may do harm."""
