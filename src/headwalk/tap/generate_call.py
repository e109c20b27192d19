"""What a running `generate` call has been told, which its forward calls do not show."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from headwalk.tap.attaching import shadow, shared
from headwalk.tap.threads import PerThread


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
    # Without a cache, what must outlast one forward call is kept here.
    memory: dict[Any, Any] = field(default_factory=dict)
    # Work on its steps that has been put off, and must be done before it returns.
    unfinished: dict[Any, Callable[[], None]] = field(default_factory=dict)

    def finish(self) -> None:
        for work in list(self.unfinished.values()):
            work()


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
