"""What a metric that is given no answers learns from a batch's clean run.

"loss" and "kl" must know which tokens the output runs along, and whether any of them sees ahead. Only the layers show
that, so `OutputTokens` listens to the clean run. Each then gives a `BatchMetric`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from headwalk.record import AttentionCall, Packing, Tokens, Visibility, upload
from headwalk.studies.metrics.reading import Reading
from headwalk.tap import Forward, Sublayer
from headwalk.transport.precision import at_least_fp32

_ROWS_AT_ONCE = 256
# A CPU is quickest on what fits its cache, and an accelerator with few launches.
_CPU_LOGITS = 2**19
_ACCELERATOR_LOGITS = 2**25


class BatchMetric(NamedTuple):
    name: str
    reading: Reading
    # Which inputs have something to score.
    has_value: Bool[Tensor, "batch"] | bool = True
    # Whether its gradient at the clean run is more than rounding error. None where only a trial can tell.
    has_slope: bool | None = True


class OutputTokens:
    """The first layer's keys, or the decoder's if one runs. Give `add` every layer's record."""

    tokens: Tokens
    packing: Packing | None

    def __init__(self, has_decoder: bool) -> None:
        self._has_decoder = has_decoder
        self._kind: tuple[Any, bool, int] | None = None
        # The masks of the layers that read these tokens, but for the causal ones.
        self.seeing_ahead: set[Visibility] = set()

    def add(self, forward: Forward, sublayer: Sublayer, call: AttentionCall) -> None:
        tokens = call.key_tokens.whole or call.key_tokens
        kind = sublayer.stack, call.source_tokens is not None and tokens.graph is None, tokens.slots
        if self._kind is None or (self._has_decoder and sublayer.stack is not self._kind[0]):
            self._kind = kind
            self.tokens = tokens
            self.packing = forward.packing
            self.seeing_ahead = set()
        if kind == self._kind and call.attention.visibility.after != 0:
            self.seeing_ahead.add(call.attention.visibility)

    @property
    def is_causal(self) -> bool:
        """Text with images counts, though an image's tokens may see each other."""
        return not self.seeing_ahead or bool(self.tokens.placeholders.any())

    def are_seen_early(self, slots: Bool[Tensor, "batch slot"]) -> bool:
        """Whether an earlier token can learn of any of these."""
        return any((_seen_early(visibility) & slots).any() for visibility in self.seeing_ahead)

    def _packing_of(self, output: Tensor) -> Packing | None:
        return self.packing if self.packing is not None and output.shape[:-1] == self.packing.shape else None

    def by_input(self, output: Tensor) -> Tensor:
        """With each document of a packed row in a row of its own."""
        packing = self._packing_of(output)
        return output if packing is None else packing.apart(output)

    def fit(self, logits: Tensor) -> bool:
        """Whether there is one row of logits for each slot."""
        return self._packing_of(logits) is not None or logits.shape[:-1] == self.tokens.real.shape

    def mean_at(
        self, slots: Bool[Tensor, "batch slot"], logits: Tensor, of_rows: Callable[[Tensor], Tensor]
    ) -> Reading:
        """Each input's mean over these of its slots, in logits that are laid out as these are. It is 0 with none."""
        counts = slots.sum(1).clamp(min=1)

        def score(picked: Float[Tensor, "read token"]) -> Float[Tensor, "batch"]:
            return summed_by_input(of_rows(picked).cpu().double(), slots) / counts

        packing = self._packing_of(logits)
        return Reading(score, slots if packing is None else packing.joined(slots))


def _seen_early(visibility: Visibility) -> Bool[Tensor, "batch slot"]:
    """The tokens that an earlier one can learn of, since it sees that token or one after it."""
    slots = visibility.key_real.shape[1]
    furthest = torch.zeros(visibility.key_real.shape, dtype=torch.long, device="cpu")
    for start in range(0, slots, _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, slots))
        device = torch.device("cpu") if visibility.irregular is None else visibility.irregular.device
        allowed = visibility.allowed(slice(None), rows, slice(0, slots), device).any(1).cpu()
        furthest[:, rows] = (allowed * torch.arange(slots, device="cpu")).amax(-1)
    return pad(furthest.cummax(1).values, (1, -1), value=-1) >= torch.arange(slots, device="cpu")


def by_rows(
    function: Callable[..., Tensor], logits: Float[Tensor, "read token"], *others: Tensor
) -> Float[Tensor, "read *rest"]:
    """`function` of a few rows at a time, in at least float32, so that no copy is the size of all the logits."""
    rows = max(1, (_CPU_LOGITS if logits.is_cpu else _ACCELERATOR_LOGITS) // logits.shape[1])
    parts = zip(
        logits.split(rows), *(upload(other, logits.device).split(rows) for other in others), strict=True
    )
    return torch.cat([function(at_least_fp32(part), *rest) for part, *rest in parts])


def summed_by_input(
    values: Float[Tensor, "read"], slots: Bool[Tensor, "batch slot"]
) -> Float[Tensor, "batch"]:
    rows, columns = upload(slots.nonzero(), values.device).T
    return values.new_zeros(slots.shape).index_put((rows, columns), values).sum(1)
