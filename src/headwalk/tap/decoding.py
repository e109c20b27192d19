"""What outlasts one forward call while a model decodes.

A `History` follows one batch of inputs through all the calls that share its cache. A `Generation` holds what a running
`generate` has been told, which its forward calls do not show. To keep something of your own for as long as either
lives, use it as the key of a `WeakKeyDictionary`.
"""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor, nn

from headwalk.record import AttentionCall, Tokens
from headwalk.tap.checks import tolerance
from headwalk.tap.random_projections import Projected
from headwalk.tap.threads import PerThread
from headwalk.tap.verdicts import Verdict, raising

if TYPE_CHECKING:
    from headwalk.tap.steps import Step

_CHANGED_CACHE = (
    "The cache changed between two decoding steps: it was reordered (as in beam search), edited or quantised. Its "
    "rows can no longer be matched to their inputs."
)


class History:
    """One batch of inputs, across the forward calls that share its cache."""

    def __init__(self) -> None:
        self.tokens: Tokens | None = None
        # By each layer's key, its newest value vectors, to notice a cache that was reordered between calls.
        self._newest_values: dict[Hashable, Tensor] = {}
        # The decoding steps that have run, but that the observers have not been shown.
        self.steps: list[Step] = []
        # Under `attach`, another thread may ask for a report, which drains them.
        self.lock = threading.RLock()

    def follow_values(self, key: Hashable, call: AttentionCall) -> list[Verdict]:
        """Whether the last token before this call still has the values that it was cached with."""
        earlier = self._newest_values.get(key)
        self._newest_values[key] = call.v[:, :, -1].detach().clone()
        index = call.v.shape[2] - call.tokens.new - 1
        if earlier is None or index < 0:
            return []
        # Latent attention rebuilds its values at every step, with different rounding.
        differs = (earlier - call.v[:, :, index]).abs() > tolerance(call.v) * earlier.abs().amax()
        return [Verdict(differs.any(), raising(_CHANGED_CACHE))]


@dataclass(frozen=True, eq=False)
class Generation:
    """One `generate` call, as its host read it from the options."""

    eos: tuple[int, ...]
    cached: bool = True
    # A decoding method whose forward calls are not one row per input, by name.
    uncountable: str | None = None
    # Whether a row can end in a way that its tokens do not show.
    custom_stopping: bool = False
    # Whether it was given code of the caller's to run between the steps.
    calls_back: bool = False
    # generate makes a mask of ones up, or drops one, so its forward calls cannot show this.
    was_given_mask: bool = False
    # Set while it runs the model only to choose a setting, as Whisper does for the language.
    is_trial: bool = False
    # The stacks that have run. Without a cache, only this knows the length of their prompts.
    stacks_begun: set[nn.Module] = field(default_factory=set)
    prompt_lengths: dict[nn.Module, int] = field(default_factory=dict)
    projected: Projected = field(default_factory=dict)
    # Those that may hold steps of its own, to be drained as it ends.
    histories: list[History] = field(default_factory=list)


GENERATION = PerThread[Generation | None](None)
