"""The ways to attach to a model: `watch`, `profile`, `capture`, `intervene` and `attach`."""
