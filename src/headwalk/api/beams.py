"""Under beam search an input is a sequence that is returned, and which those are shows only at the end.

So each row's sums move with the row from step to step. Where one of the best sequences so far ends, its row's sums are
put aside, and they are dropped again once better ones have pushed it out.
"""

import torch

from headwalk.api.layer_sums import BatchSums
from headwalk.tap.decoding import Endings


class BeamSums:
    """One search, as one `Meter` has measured it."""

    def __init__(self, prompt: BatchSums) -> None:
        self.running = prompt
        self._ranked_slots = 0
        self._endings: Endings = []
        self._ended: dict[tuple[int, int], BatchSums] = {}

    def rank(self, endings: Endings) -> None:
        # A model may search several times in one `generate`, as Whisper does for a long recording.
        if self.running.slots == self._ranked_slots:
            return
        self._ranked_slots = self.running.slots
        self._endings = endings
        self._ended = {
            ending: self._ended.get(ending) or self.running.of_rows(torch.tensor(ending[:1], device="cpu"))
            for own in endings
            for ending in own
        }

    def best(self) -> list[list[BatchSums]]:
        """For each input, its sequences in order."""
        return [[self._ended[ending] for ending in own] for own in self._endings]
