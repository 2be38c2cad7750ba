"""Copy and restore PostgreSQL clusters, and prove the copy whole."""
