"""What a running `generate` call has been told, which its forward calls do not show."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from headwalk.hosts.hooks import shadow, shared

_RUNNING = threading.local()


@dataclass(frozen=True)
class Generation:
    eos: tuple[int, ...]
    cached: bool = True
    # A decoding method whose forward calls are not one row per input, by name.
    uncountable: str | None = None
    # Whether a row can end in a way that its tokens do not show.
    custom_stopping: bool = False
    # Without a cache, what must outlast one forward call is kept here.
    memory: dict[Any, Any] = field(default_factory=dict)


def running_generation() -> Generation | None:
    return getattr(_RUNNING, "generation", None)


def token_ids(value: Any) -> tuple[int, ...]:
    return () if value is None else tuple(torch.as_tensor(value, device="cpu").flatten().tolist())


@contextmanager
def _running(generation: Generation) -> Iterator[None]:
    outer = running_generation()
    _RUNNING.generation = generation
    try:
        yield
    finally:
        _RUNNING.generation = outer


def _stream(generation: Generation, steps: Iterator[Any]) -> Iterator[Any]:
    finished = object()
    while True:
        with _running(generation):
            step = next(steps, finished)
        if step is finished:
            return
        yield step


def _run(read: Callable[[dict], Generation], extra: dict, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        named = inspect.signature(original).bind_partial(*args).arguments
    except TypeError:
        named = {}
    generation = read({**named, **kwargs})
    with _running(generation):
        result = original(*args, **{**kwargs, **extra})
    return _stream(generation, result) if inspect.isgenerator(result) else result


def follow(
    model: Any, method: str, read: Callable[[dict], Generation], **extra: Any
) -> AbstractContextManager[None]:
    """While open, `running_generation()` describes any call of `model.method` in this thread."""
    return shared((id(model), method), lambda: shadow(model, method, partial(_run, read, extra)))


def transformers_generation(model: Any, options: dict) -> Generation:
    configs = [options.get("generation_config"), model.generation_config]

    def option(name: str) -> Any:
        if name in options:
            return options[name]
        return next((v for config in configs if (v := getattr(config, name, None)) is not None), None)

    methods = {
        "beam search": (option("num_beams") or 1) > 1,
        "assisted decoding": any(
            option(name)
            for name in ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
        ),
        "classifier-free guidance": option("guidance_scale") not in (None, 1),
        "contrastive search": bool(option("penalty_alpha")),
        "chunked prefill": bool(option("prefill_chunk_size")),
        "a custom generate": option("custom_generate") is not None,
    }
    return Generation(
        eos=token_ids(option("eos_token_id")),
        cached=option("use_cache") is not False,
        uncountable=next((name for name, used in methods.items() if used), None),
        custom_stopping=bool(option("stopping_criteria") or option("stop_strings")),
    )
