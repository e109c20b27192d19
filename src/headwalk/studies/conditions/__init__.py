"""Runs a batch under many sets of edits. Every exact experiment goes through `Conditions`."""

from headwalk.studies.conditions.running import Conditions, naming

__all__ = ["Conditions", "naming"]
