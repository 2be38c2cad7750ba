"""`bbpipe archive`, the service that streams a server's WAL into a place."""
