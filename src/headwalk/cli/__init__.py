"""The command line."""

from headwalk.cli.commands import main

__all__ = ["main"]
