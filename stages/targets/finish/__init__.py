"""Prepares a target on this host, makes its files durable, and commits it."""
