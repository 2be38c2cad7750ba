"""bbpipe-wal: archive_command and restore_command.

A server runs one of them for each segment, and Python takes longer to start than a segment takes to archive. So the
command is a small C program, front.c, which hands its arguments to a worker, and starts one if there is none. What the
worker has done ahead is only in its memory and in nameless files, so nothing of it outlasts a crash.
"""
