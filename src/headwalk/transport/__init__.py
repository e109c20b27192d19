"""Pure tensor maths. Nothing here knows about a model or a host."""
