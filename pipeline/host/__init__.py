"""Probes of the host: its filesystems and disks, this process's limits, and the kernel's counters.

`priority` also acts on the host: it lowers the CPU and I/O priority of this process.
"""
