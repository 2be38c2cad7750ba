"""The stores that hold backups: local folders and S3 prefixes. `base.py` has the contract that they all keep."""
