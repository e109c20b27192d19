from headwalk.tap.verdicts import joined, read_together  # noqa: F401  # COMPAT
