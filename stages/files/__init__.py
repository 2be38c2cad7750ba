"""Files on their way from a source to a target: the sink that takes them, and the records that cross a ring."""
