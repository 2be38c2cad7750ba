"""What a running job does about trouble that shows only after it was planned."""
