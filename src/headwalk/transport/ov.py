"""A layer's value and output weights, in TransformerLens's layout, and what follows from them.

A head's OV map is W_V W_O. It is kept as these two factors, and is never multiplied out. Results that depend on the
weights alone, such as Gram matrices and singular bases, are remembered until the weights change.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.transport.precision import at_least_fp32, fp64
from headwalk.transport.products import inner_products

T = TypeVar("T")
_EDITS_REMEMBERED = 2
# Entries in a chunk: about a CPU's share of cache, and enough to keep an accelerator busy.
_CPU_CHUNK_ELEMENTS = 2**20
_ACCELERATOR_CHUNK_ELEMENTS = 2**26
# Up to this H * d_head, keeping W_O W_O^T halves the work for about 2 MiB a layer.
MAX_KEPT_GRAM_WIDTH = 1024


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

    def placed(self, result: Tensor) -> Tensor:
        """A float64 result on the weights' device, and in the dtype of products with them."""
        return result.to(self.W_O.device, torch.promote_types(self.W_O.dtype, torch.float32))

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


class HeadPairs(NamedTuple):
    """Every pair of heads, as a head and the one that is `step` further round a ring of them.

    Half of the steps reach every pair, so a symmetric table needs half the work, and still has a regular shape.
    """

    # The heads in order, and then the first half again, so that each step's partners are a slice.
    ring: Int[Tensor, "ring"]
    # For `[head, step]`, its place in a flat `[head, head]` table, and how many entries there it stands for.
    places: Int[Tensor, "head step"]
    counts: Int[Tensor, "head step"]
    # For each entry of that table, its place in a flat `[head, step]` one.
    sources: Int[Tensor, "entry"]


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def head_pairs(heads: int, device: torch.device) -> HeadPairs:
    ring = torch.arange(heads + heads // 2, device=device) % heads
    steps = torch.arange(heads // 2 + 1, device=device)
    own = ring[:heads, None]
    # A head's pair with itself has no mirror image, and one with the opposite head is reached from both ends.
    counts = 2 - (2 * steps % heads == 0).long().expand(heads, -1)
    apart = (own.T - own) % heads
    sources = torch.where(apart < len(steps), own * len(steps) + apart, own.T * len(steps) + apart.T)
    return HeadPairs(ring, own * heads + (own + steps) % heads, counts, sources.flatten())


def output_gram_blocks(weights: OVWeights) -> Float[Tensor, "head step_rows d_head"]:
    """W_O^b W_O^a.T for each head a and each of its partners b in `HeadPairs`, stacked."""
    W_O = at_least_fp32(weights.W_O.detach())
    heads, d_head, _ = W_O.shape
    ring = W_O[head_pairs(heads, W_O.device).ring].flatten(0, 1)
    return (W_O @ ring.unfold(0, (heads // 2 + 1) * d_head, d_head)).mT


def head_grams(weights: OVWeights) -> Float[Tensor, "head d_head d_head"]:
    """W_O^h W_O^h.T for each head alone."""
    W_O = at_least_fp32(weights.W_O.detach())
    return W_O @ W_O.mT


def head_squares(
    z: Float[Tensor, "batch head n d_head"], grams: Float[Tensor, "*lead head d_head d_head"]
) -> Float[Tensor, "batch head n"]:
    """norm(z W_O^h)^2, without leaving the head's own width."""
    return (z @ grams.to(z.dtype)).mul_(z).sum(-1).clamp(min=0)


def message_grams(
    values: Float[Tensor, "batch group key d_head"],
    weights: OVWeights,
    bias: Float[Tensor, "group d_head"] | None = None,
) -> Float[Tensor, "batch key head head"]:
    """Q[j, a, b] = <v_j^a W_O^a, v_j^b W_O^b>, where v is the values less their bias."""
    batch, _, keys, d_head = values.shape
    heads, _, width = weights.W_O.shape
    flat = values.transpose(1, 2).flatten(0, 1)
    keep_gram = heads * d_head <= MAX_KEPT_GRAM_WIDTH
    budget = _CPU_CHUNK_ELEMENTS if values.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS
    step = max(64, budget // (heads * (d_head * (heads // 2 + 1) if keep_gram else width)) // 64 * 64)
    W_O = weights.W_O if keep_gram else at_least_fp32(weights.W_O)
    grams = []
    for chunk in flat.split(step):
        v = at_least_fp32(chunk) if bias is None else at_least_fp32(chunk) - bias
        if keep_gram:
            grams.append(_from_output_gram(v, weights.derived(output_gram_blocks)))
        else:
            messages = (per_head(v, heads, dim=1).transpose(0, 1) @ W_O).transpose(0, 1)
            grams.append(messages @ messages.mT)
    return (grams[0] if len(grams) == 1 else torch.cat(grams)).view(batch, keys, heads, heads)


def _from_output_gram(
    v: Float[Tensor, "n group d_head"], blocks: Float[Tensor, "head step_rows d_head"]
) -> Float[Tensor, "n entry"]:
    heads, _, d_head = blocks.shape
    pairs = head_pairs(heads, v.device)
    ring = per_head(v, heads, dim=1).index_select(1, pairs.ring).transpose(0, 1)
    partners = ring.unfold(0, heads // 2 + 1, 1).mT
    sent = inner_products(ring[:heads], blocks).unflatten(2, (-1, d_head))
    return sent.mul_(partners).sum(-1).transpose(0, 1).flatten(1).index_select(1, pairs.sources)


@torch.inference_mode(False)
@torch.no_grad()
def singular_bases(
    weights: OVWeights,
) -> tuple[Float[Tensor, "head d_head rank"], Float[Tensor, "head rank d_head"]]:
    """L and R such that W_V L[:, :r] R[:r] W_O is the best rank-r approximation of W_V W_O."""
    V = per_head(fp64(weights.W_V), weights.heads)
    U = fp64(weights.W_O)
    left, sigma, _ = torch.linalg.svd(U, full_matrices=False)
    inverse = torch.where(sigma > 1e-12 * sigma[:, :1], 1 / sigma, 0)
    scaled = left * sigma[:, None]
    rotation = torch.linalg.svd(V @ scaled, full_matrices=False).Vh
    return weights.placed(scaled @ rotation.mT), weights.placed(rotation @ (left * inverse[:, None]).mT)
