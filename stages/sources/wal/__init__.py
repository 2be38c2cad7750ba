"""The WAL that is streamed beside a backup."""
