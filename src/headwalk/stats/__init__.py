"""Statistics, one in each file. Each turns a layer's calls into per-input values, which a tally then averages.

Exporting one from `headwalk` imports its file, which puts it in the glossary and on the command line.
"""

from headwalk.stats.base import BY_COMMAND_NAME, Statistic
from headwalk.stats.keys import KEYS

__all__ = ["BY_COMMAND_NAME", "KEYS", "Statistic"]
