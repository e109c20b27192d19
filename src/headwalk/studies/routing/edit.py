"""Until the circuits import the class from its own module."""

from headwalk.studies.routing.cross_head import CrossHeadRouting as Routing

__all__ = ["Routing"]
