from headwalk.tap.draft import Amend, HeadOutputs, State  # noqa: F401  # COMPAT
