"""Fits a job to its host (processes, memory, I/O sizes and CPUs), and probes disks for `doctor` and `diagnose`."""
