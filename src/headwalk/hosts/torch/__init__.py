"""Plain torch modules: `nn.MultiheadAttention`, PyG's layers, and users' own through the adapters."""
