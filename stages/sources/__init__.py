"""The stages that produce files. Each gives them to the sink that the planner has put together for it."""
