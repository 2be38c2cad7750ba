"""What a run gathers as it goes, and stores only at the end of an archive or at its commit."""
