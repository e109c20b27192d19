"""Where the sinks are, and whether they matter."""
