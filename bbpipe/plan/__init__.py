"""The planner: turns a job into a graph of stages."""
