"""Which heads and edges a behaviour rests on."""
