"""TransformerLens's `TransformerBridge` and `HookedTransformer`."""
