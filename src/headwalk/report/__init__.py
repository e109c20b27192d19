"""Results: labelled arrays with their errors and protocol, and the file that holds them."""

from headwalk.report.report import Report
from headwalk.report.result import Result

__all__ = ["Report", "Result"]
