"""The same inputs through two models, or at several lengths."""
