"""Samples the stages of a run with py-spy, and draws what it finds."""
