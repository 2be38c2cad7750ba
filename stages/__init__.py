"""The stages that a job is built from, each of which runs in a process of its own, and what they share.

Files flow from sources/ through filters/ and transforms/ to targets/. docs/architecture.md has the map.
"""
