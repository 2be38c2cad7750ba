"""Measures bbpipe beside its peers, and beside the limit of the same machine in the same run."""
