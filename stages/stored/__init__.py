"""Backups as they lie in a store: finding them, chaining them, dividing them into work, and checking them."""
