"""What the stages of a run agree on: their roles, the sink, a ring's directives, facts, news, and the tenure."""
