"""What status, list, verify, drill, expire, pin, unpin and remove do, for the commands and the Python API alike.

Each takes one of `requests`, tells an `Audience` what happens, and returns one of `results`. It prints nothing. It runs
only in the main thread of a process that is bbpipe's own, which `apart` starts for another program.
"""
