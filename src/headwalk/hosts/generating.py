"""Follows a model's `generate`, so that its forward calls can ask `GENERATION` what it was told."""

from headwalk.tap.decoding import follow, follow_trial, token_ids

__all__ = ["follow", "follow_trial", "token_ids"]
