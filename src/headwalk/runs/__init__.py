"""The three ways to measure a model: `watch`, `profile` and `capture`."""
