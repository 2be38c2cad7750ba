"""One module for each kind of target, with `plan_target(plan) -> TargetPlan`, and the writers that they share."""
