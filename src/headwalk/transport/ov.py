"""A layer's value and output weights, in TransformerLens's layout."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.transport.precision import at_least_fp32

T = TypeVar("T")
_EDITS_REMEMBERED = 2


class Factors(NamedTuple):
    """The product `A @ B`, not yet taken."""

    A: Float[Tensor, "head left rank"]
    B: Float[Tensor, "head rank right"]


def per_head(grouped: Tensor, heads: int, dim: int = 0) -> Tensor:
    """Give each query head its KV group's entry along `dim`."""
    groups = grouped.shape[dim]
    return grouped if groups == heads else grouped.repeat_interleave(heads // groups, dim=dim)


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def no_bias(size: int, dtype: torch.dtype, device: torch.device) -> Float[Tensor, "size"]:
    """Zeros that `is_absent` knows, however they are viewed, without reading the device."""
    zeros = torch.zeros(size, dtype=dtype, device=device)
    vars(zeros)["is_no_bias"] = True
    return zeros


def is_absent(bias: Tensor) -> bool:
    return "is_no_bias" in vars(bias if bias._base is None else bias._base)


@dataclass(frozen=True, eq=False)
class OVWeights:
    W_V: Float[Tensor, "group d_in d_head"]
    b_V: Float[Tensor, "group d_head"]
    W_O: Float[Tensor, "head d_head d_out"]
    b_O: Float[Tensor, "d_out"]
    # Results that depend on these values alone. A host shares it between calls until they change.
    memo: dict[Any, Any] = field(default_factory=dict, repr=False)
    # Set where an edit has given each head its own W_V: the number that the model has.
    unedited_groups: int | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The model's KV groups, d_in and d_head, from which a chance level is worked out."""
        groups, width, d_head = self.W_V.shape
        return self.unedited_groups or groups, width, d_head

    @property
    def heads(self) -> int:
        return self.W_O.shape[0]

    def derived(self, build: Callable[["OVWeights"], T]) -> T:
        if build not in self.memo:
            self.memo[build] = build(self)
        return self.memo[build]

    def with_values(
        self, edit: Hashable, W_V: Float[Tensor, "head d_in d_head"], b_V: Float[Tensor, "head d_head"]
    ) -> "OVWeights":
        """The weights after an edit. The last few edits keep their derived results."""
        memos = self.memo.setdefault("edits", {})
        memos[edit] = memos.pop(edit, {})
        if len(memos) > _EDITS_REMEMBERED:
            del memos[next(iter(memos))]
        return OVWeights(W_V, b_V, self.W_O, self.b_O, memos[edit], self.sizes[0])

    def ov(self) -> Factors:
        """M_h = W_V W_O for each query head."""
        return Factors(per_head(at_least_fp32(self.W_V), self.heads), at_least_fp32(self.W_O))

    def value_bias_outputs(self) -> Float[Tensor, "head d_out"]:
        """What each head's value bias adds to the output when its row sums to 1."""
        b_V = per_head(at_least_fp32(self.b_V), self.heads)
        return (b_V[:, None] @ at_least_fp32(self.W_O))[:, 0]
