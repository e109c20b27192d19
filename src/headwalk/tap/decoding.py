"""What outlasts one forward call while a model decodes.

A `History` follows one batch of inputs through all the calls that share its cache. A `Generation` holds what a running
`generate` has been told, which its forward calls do not show. To keep something of your own for as long as either
lives, use it as the key of a `WeakKeyDictionary`.
"""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from headwalk.errors import UnsupportedModelError
from headwalk.record import AttentionCall, Tokens
from headwalk.tap.attaching import shadow, shared
from headwalk.tap.checks import tolerance
from headwalk.tap.random_projections import Projected
from headwalk.tap.threads import PerThread
from headwalk.tap.verdicts import Verdict, raising

if TYPE_CHECKING:
    from headwalk.tap.queue import Queue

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
        self.queue: Queue | None = None
        # Under `attach`, another thread may ask for a report, which drains that queue.
        self.lock = threading.RLock()

    @property
    def queued_steps(self) -> int:
        """How many decoding steps have run that the observers have not been shown."""
        return 0 if self.queue is None else len(self.queue.steps)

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


def next_tokens(
    earlier: Tokens,
    real: Bool[Tensor, "batch new"],
    ids: Int[Tensor, "batch new"] | None,
    outer_ids: Int[Tensor, "batch new"] | None,
    eos: tuple[int, ...],
    opens_generation: bool,
    **flags: Any,
) -> Tokens:
    """Of a call that continues a cache: the earlier tokens, and then these."""
    batch, new = real.shape
    if len(earlier.real) != batch:
        raise UnsupportedModelError("The cache's batch size changed between two decoding steps.")
    # A model writes one token at a time. A later `generate` may start on the last of a prompt, or of an answer.
    is_given = new > 1 or (opens_generation and earlier.last_turn_end == earlier.slots)
    turn = (range(earlier.slots, earlier.slots + new),) if is_given else ()
    ended = None if earlier.ended is None or is_given else earlier.ended[:, -1:]
    known = outer_ids if ids is None else ids
    if eos and not is_given and known is not None:
        is_eos = torch.isin(known, torch.tensor(eos, device="cpu"))
        ended = is_eos if ended is None else ended | is_eos
    return replace(
        earlier,
        real=torch.cat([earlier.real, real], 1),
        new=new,
        ids=_continued(earlier.ids, ids),
        outer_ids=_continued(earlier.outer_ids, outer_ids),
        ended=ended,
        later_turns=earlier.later_turns + turn,
        graph=None,
        given=None,
        rotation=None,
        **flags,
    )


def _continued(earlier: Tensor | None, new: Tensor | None) -> Int[Tensor, "batch slot"] | None:
    return None if earlier is None or new is None else torch.cat([earlier, new], 1)


class Histories:
    """Finds a cache's history, and forgets it when the cache is freed. Each stack of layers has its own."""

    def __init__(self) -> None:
        self._by_cache = WeakIdKeyDictionary()

    def find(self, cache: Any, past: int) -> History:
        if past and self.slots_seen(cache) == past:
            return self._by_cache[cache]
        history = History()
        self.link(cache, history)
        return history

    def slots_seen(self, cache: Any) -> int:
        """How many tokens the cache held after the last call that was seen."""
        history = self._by_cache.get(cache)
        return 0 if history is None or history.tokens is None else history.tokens.slots

    def link(self, cache: Any, history: History) -> None:
        if cache is not None:
            self._by_cache[cache] = history

    def take(self, other: "Histories") -> None:
        """Learn of the caches that only `other` knows. So a client that is attached again goes on with its own."""
        for cache, history in list(other._by_cache.items()):
            self._by_cache.setdefault(cache, history)

    def clear(self) -> None:
        self._by_cache.clear()


@dataclass(frozen=True, eq=False)
class Generation:
    """One `generate` call, as its host read it from the options."""

    eos: tuple[int, ...]
    cached: bool = True
    # A decoding method whose forward calls are not one row per input, by name.
    uncountable: str | None = None
    # Whether a row can end in a way that its tokens do not show.
    custom_stopping: bool = False
    # Whether the caller holds the cache, and whether code of theirs runs between the steps.
    was_given_cache: bool = False
    calls_back: bool = False
    # generate makes a mask of ones up, or drops one, so its forward calls cannot show this.
    was_given_mask: bool = False
    # Set while it runs the model only to choose a setting, as Whisper does for the language.
    is_trial: bool = False
    # The stacks that have run, each by its `Histories`. Without a cache, only this knows the length of their prompts.
    stacks_begun: set[Histories] = field(default_factory=set)
    prompt_lengths: dict[Histories, int] = field(default_factory=dict)
    projected: Projected = field(default_factory=dict)
    # The `flush` of each queue that has held its steps.
    on_end: list[Callable[[], None]] = field(default_factory=list)

    def finish(self) -> None:
        while self.on_end:
            self.on_end.pop(0)()


GENERATION = PerThread[Generation | None](None)


def token_ids(value: Any) -> tuple[int, ...]:
    return () if value is None else tuple(torch.as_tensor(value, device="cpu").flatten().tolist())


def _stream(generation: Generation, steps: Iterator[Any]) -> Iterator[Any]:
    finished = object()
    while True:
        with GENERATION.set_to(generation):
            step = next(steps, finished)
        if step is finished:
            return generation.finish()
        yield step


def _run(read: Callable[[dict], Generation], extra: dict, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        named = inspect.signature(original).bind_partial(*args).arguments
    except TypeError:
        named = {}
    options = {**named, **kwargs}
    generation = replace(read(options), was_given_mask=options.get("attention_mask") is not None)
    try:
        with GENERATION.set_to(generation):
            result = original(*args, **{**kwargs, **extra})
    except Exception:
        # The steps that had run still count, and must not keep the cache alive.
        with suppress(Exception):
            generation.finish()
        raise
    generation.finish()
    return _stream(generation, result) if inspect.isgenerator(result) else result


def follow(
    model: Any, method: str, read: Callable[[dict], Generation], **extra: Any
) -> AbstractContextManager[None]:
    """While open, `GENERATION` describes any call of `model.method` in this thread."""
    return shared((id(model), method), lambda: shadow(model, method, partial(_run, read, extra)))


def _try_out(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    generation = GENERATION.value
    with GENERATION.set_to(None if generation is None else replace(generation, is_trial=True)):
        return original(*args, **kwargs)


def follow_trial(model: Any, method: str) -> AbstractContextManager[None]:
    """While open, the forward calls that `generate` makes through this method are no inputs."""
    return shared((id(model), method), lambda: shadow(model, method, _try_out))
