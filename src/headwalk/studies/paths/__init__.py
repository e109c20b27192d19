"""Which sender feeds which receiver: the effect of every path, and the circuits that the largest ones make."""
