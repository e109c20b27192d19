"""Graph models: PyG's attention layers, and the graphs among a model's arguments."""
