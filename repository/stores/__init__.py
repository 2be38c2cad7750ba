"""The kinds of store that hold backups. `base.py` has the contract that each of them keeps."""
