"""Fits a job to its host: the number of processes, their memory, the size of their I/O, and their CPUs."""
