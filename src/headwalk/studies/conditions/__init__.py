"""Runs a batch under many sets of edits. Every exact experiment goes through `Conditions`."""

from headwalk.studies.conditions.running import Conditions

__all__ = ["Conditions"]
