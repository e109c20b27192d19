"""Results: labelled arrays with their errors and protocol, and the file that holds them."""

from headwalk.results.report import Report
from headwalk.results.result import Result

__all__ = ["Report", "Result"]
