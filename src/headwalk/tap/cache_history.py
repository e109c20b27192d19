from headwalk.tap.decoding import History  # noqa: F401  # COMPAT
