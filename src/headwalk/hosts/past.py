"""`Past`: the keys and values of an unedited run, from which other runs of the same inputs start at a later token.

A host wraps one in its library's own kind of cache. Unlike a real cache it never grows, and it makes a layer's copy
only while that layer runs.
"""

from dataclasses import dataclass, field

import torch
from jaxtyping import Int
from torch import Tensor, nn

from headwalk.record import upload
from headwalk.tap.introspection import is_librarys, named_parts

# Their modules change a model's weights, and treat every token alike.
_ADAPTERS = ("peft.", "bitsandbytes.")


def has_only_libraries_parts(model: nn.Module) -> bool:
    """A module of the user's may pick a token by its index, which would be another one after a past."""
    kinds = {type(part) for part in named_parts(model)}
    return all(is_librarys(kind) or kind.__module__.startswith(_ADAPTERS) for kind in kinds)


@dataclass(frozen=True, eq=False)
class Past:
    """With no `rows`, the call is the unedited run, and its keys and values are kept."""

    by_layer: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # Which of the kept inputs each of the call's rows goes on from, and after how many slots.
    rows: Int[Tensor, "batch"] | None = None
    length: int = 0

    def joined(self, layer: int, keys: Tensor, values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The earlier tokens' keys and values, and then these. The tokens run along `dim`."""
        if self.rows is None:
            self.by_layer[layer] = keys, values
            return keys, values
        rows = upload(self.rows, keys.device)
        old_keys, old_values = (old.narrow(dim, 0, self.length)[rows] for old in self.by_layer[layer])
        return torch.cat([old_keys, keys], dim), torch.cat([old_values, values], dim)
