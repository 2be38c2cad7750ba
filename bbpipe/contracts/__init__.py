"""What the stages of a run agree on: the sink, a ring's directives, facts, news, and a run's tenure of its target."""
