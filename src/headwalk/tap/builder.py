from headwalk.tap.draft import Amend, HeadOutputs, State  # noqa: F401  # COMPAT
from headwalk.tap.entry import surroundings_key  # noqa: F401  # COMPAT
