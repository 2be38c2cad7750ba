"""The stages between a source and a target, for work that needs cores of its own."""
