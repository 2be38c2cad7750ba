"""Runs a job: starts a supervisor for each attempt, follows it, and turns what happened into a report."""
