"""What a transformers cache shows of the tokens that it has lost."""

from typing import Any

from torch import Tensor


def _layers(cache: Any) -> Any:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", ())


def shortest_window(cache: Any, config: Any) -> int | None:
    """A layer with a sliding window keeps only that many of the latest keys."""
    windows = (getattr(owner, "sliding_window", None) for owner in (config, *_layers(cache)))
    return min((window for window in windows if isinstance(window, int)), default=None)


def is_cropped(cache: Any) -> bool:
    """`crop` leaves a view of the first keys. Evicting others takes a copy, or a view that starts later."""
    held = (getattr(layer, "keys", None) for layer in _layers(cache))
    keys = next((keys for keys in held if isinstance(keys, Tensor)), None)
    return keys is not None and keys.storage_offset() == 0 and keys.untyped_storage().nbytes() > keys.nbytes
