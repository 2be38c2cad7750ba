"""Real servers and outside faults, shared by the tests, the demo and the benchmark."""
