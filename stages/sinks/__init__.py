"""The sinks at the end of a chain of filters, which lay files out in the slots of a ring, and the chain itself."""
