"""Results: labelled arrays with their errors and protocol, and the file that holds them."""

from headwalk.report.report import Report

__all__ = ["Report"]
