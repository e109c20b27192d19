"""Follows a model's `generate`, so that its forward calls can ask `GENERATION` what it was told."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from headwalk.tap import shadow, shared
from headwalk.tap.decoding import GENERATION, Generation
from headwalk.tap.steps import drain_steps


def token_ids(value: Any) -> tuple[int, ...]:
    return () if value is None else tuple(torch.as_tensor(value, device="cpu").flatten().tolist())


def _finish(generation: Generation) -> None:
    while generation.histories:
        history = next(iter(generation.histories))
        del generation.histories[history]
        drain_steps(history)


def _note_last_tokens(generation: Generation, sequences: Int[Tensor, "batch slot"]) -> None:
    """The model reads its last token only if a later call brings it back, as a chat's next turn does."""
    history = next(reversed(generation.histories), None)
    if history is None or history.tokens is None or generation.beams is not None:
        return
    if len(sequences) == history.tokens.size:
        ended = history.tokens.ended
        last = sequences[:, -1].cpu().clone()
        history.contents.unread[history.tokens.slots] = (
            last if ended is None else last.masked_fill(ended[:, -1], -1)
        )


def _stream(generation: Generation, steps: Iterator[Any]) -> Iterator[Any]:
    finished = object()
    while True:
        with GENERATION.set_to(generation):
            step = next(steps, finished)
        if step is finished:
            return _finish(generation)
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
            _finish(generation)
        raise
    sequences = result.get("sequences") if isinstance(result, Mapping) else result
    count = None
    if isinstance(sequences, Tensor) and sequences.ndim == 2:
        count = len(sequences)
        _note_last_tokens(generation, sequences)
    _finish(generation)
    while generation.at_end:
        generation.at_end.pop(0)(count)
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
