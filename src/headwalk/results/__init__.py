"""What a run hands back, and all that can be done with it: reading, printing, saving, merging and plotting.

A `Result` is labelled arrays and a protocol, which says how they were measured. Everything that it shows is worked out
from those two, so a result that was loaded or merged shows the same. This folder knows no study. Each study
subclasses `Result` in its own folder, and result.py says how.
"""

from headwalk.results.report import Report
from headwalk.results.result import Result

__all__ = ["Report", "Result"]
