"""What outlasts one forward call while a model decodes.

A `History` follows one batch of inputs through all the calls that add to them. A `Generation` holds what a running
`generate` has been told, which its forward calls do not show. To keep something of your own for as long as either
lives, use it as the key of a `WeakKeyDictionary`.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jaxtyping import Int, Shaped
from torch import Tensor, nn

from headwalk.record import Tokens
from headwalk.tap.caches import Contents
from headwalk.tap.random_projections import Projected
from headwalk.tap.threads import PerThread

if TYPE_CHECKING:
    from headwalk.tap.steps import Step

# Nothing shows when a loop of the user's own has ended, so only this many are kept going at once.
MAX_LOOPS = 4
# For each input, its best sequences so far in order: the row that wrote each one's last token, and at which step.
Endings = list[list[tuple[int, int]]]


class History:
    """One batch of inputs, across the forward calls that add to them."""

    def __init__(self) -> None:
        self.tokens: Tokens | None = None
        self.contents = Contents()
        # The decoding steps that have run, but that the observers have not been shown.
        self.steps: list[Step] = []
        # Under `attach`, another thread may ask for a report, which drains them.
        self.lock = threading.RLock()


@dataclass(eq=False)
class Beams:
    """What a beam search decides between its forward calls."""

    # How many of each input's best sequences may be returned.
    kept: int
    # For each row of the next call, the row that it had in the last.
    parents: Int[Tensor, "batch"] | None = None
    # Each is called after every step.
    listeners: list[Callable[[Endings], None]] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Generation:
    """One `generate` call, as its host read it from the options."""

    eos: tuple[int, ...]
    cached: bool = True
    # A decoding method whose forward calls cannot be followed, by name.
    uncountable: str | None = None
    beams: Beams | None = None
    # How many sequences it was asked to return for each input.
    returned: int = 1
    # What it was given, with any tokens that the cache holds already.
    prompt_ids: Int[Tensor, "batch slot"] | None = None
    prompt_mask: Shaped[Tensor, "_batch _slot"] | None = None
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
    # Those that it has added to, oldest first. They may hold steps of its own, to be drained as it ends.
    histories: dict[History, None] = field(default_factory=dict)
    # Called once it has ended well, with how many sequences it gave in all, if its result shows that.
    at_end: list[Callable[[int | None], None]] = field(default_factory=list)

    def returned_for_each(self, inputs: int, in_all: int | None) -> int:
        """Whisper repeats its inputs itself, and then takes one sequence for each."""
        return self.returned if in_all is None else max(1, min(self.returned, in_all // inputs))


GENERATION = PerThread[Generation | None](None)
