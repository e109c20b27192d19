"""Why a head attends where it does.

With every norm held at its real scale, q and k are affine in the stream. So any split of the stream into parts
(`stream_parts.py`, or an autoencoder's in `features.py`) splits q and k (`parts.py`), and a score is the sum of the
products of their parts (`explanation.py`).
"""

from headwalk.captures.scores.explanation import POSITION_BIAS, explained_score
from headwalk.captures.scores.parts import ScoreParts, TokenParts

__all__ = ["POSITION_BIAS", "ScoreParts", "TokenParts", "explained_score"]
