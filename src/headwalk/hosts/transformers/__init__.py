"""transformers models, and nnsight's wrapper round them."""
