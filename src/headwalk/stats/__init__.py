"""Statistics: what is measured of each layer's attention, as sums for each input.

`base.py` has the class that every statistic derives from, and `measurement.py` what its hook is given. `rows.py` says
which rows count, `sums.py` how sums add up, and `keys.py` how a result is described. Every other file is one statistic.
Exporting one from `headwalk` imports its file, which puts it in the glossary and on the command line.
"""

from headwalk.stats.base import BY_COMMAND_NAME, Statistic

__all__ = ["BY_COMMAND_NAME", "Statistic"]
