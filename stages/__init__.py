"""The stages that a job is built from. Each runs in a process of its own."""
