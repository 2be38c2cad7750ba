"""Plans the targets. `directory`, `tar` and `blackhole` each have `plan_target(plan)`; the rest are their parts."""
