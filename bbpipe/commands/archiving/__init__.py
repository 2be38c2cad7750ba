"""The parts of `bbpipe archive`: where it starts on each connection, and the stream."""
