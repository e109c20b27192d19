"""A fused loop in C, compiled on first use where Linux has a compiler."""
