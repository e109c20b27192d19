from headwalk.tap.decoding import GENERATION, Generation, follow, follow_trial, token_ids  # noqa: F401  # COMPAT
