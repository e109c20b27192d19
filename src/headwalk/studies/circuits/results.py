"""Moved. This file goes once nothing imports it."""

from headwalk.studies.circuits.edge_effects_result import DIGESTS, EDGE, EdgeEffects  # noqa: F401
from headwalk.studies.circuits.patching_result import Patching, share_restored  # noqa: F401
