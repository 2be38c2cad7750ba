"""The stores that hold backups: local folders, S3 and Azure. `base.py` has the contract that they all keep."""
