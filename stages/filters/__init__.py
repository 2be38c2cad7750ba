"""Sinks that check or change files on their way, in the process of the stage that produces them."""
