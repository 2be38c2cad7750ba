"""One module for each `source.type`, under that name. Each defines `PLANNER`, a `SourcePlanner`."""
