"""The configuration that a copy inherits: reading its files, making it the copy's own, and finding what it lacks."""
