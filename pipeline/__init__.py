"""The machinery that runs a job as a graph of processes.

It holds the supervisor, the contract of a stage, rings in shared memory, control messages, the errors that end a run,
the I/O engines, and probes of the host. The only code here that knows PostgreSQL's formats is the C extension's
checksums of pages.
"""
