"""Score matrices as step functions on the unit square, after Netto, Eliasof and Ruiz (arXiv 2609.35620).

A layer's scores are made symmetric, their nodes are sorted, and the result is averaged over a coarse grid. A long
input's matrix is too large to hold, so a `Symmetric` computes it a part at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import starmap
from operator import add

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import interpolate

from headwalk.engine.tiles import Tile
from headwalk.errors import HeadwalkError, InputError, NotApplicableError
from headwalk.record import Attention, AttentionCall
from headwalk.transport.precision import no_autocast

Part = Float[Tensor, "*lead rows columns"]
# The orders that follow from a head's own scores, so that each head has its own.
BY_SCORES = ("degree", "spectral")
DIRECT_ELEMENTS = 2**22
_WIDTH = 4
_LARGEST_BASIS = 32
_MOST_PRODUCTS = 2000
Matrices = Float[Tensor, "*lead n n"]
_GRID = 200
_BLOCK_SIDE = 256


@dataclass(frozen=True, eq=False)
class Symmetric:
    """`block(rows, columns)` is asked only for blocks on or below the diagonal, in float64 on the CPU."""

    size: int
    side: int
    block: Callable[[slice, slice], Part]

    @classmethod
    def of(cls, whole: Float[Tensor, "*lead n n"]) -> "Symmetric":
        return cls(whole.shape[-1], whole.shape[-1], lambda rows, columns: whole)

    @cached_property
    def whole(self) -> Float[Tensor, "*lead n n"] | None:
        """The matrices themselves, if they are one block."""
        return self.block(slice(0, self.size), slice(0, self.size)) if self.size <= self.side else None

    def lower_blocks(self) -> Iterator[tuple[slice, slice, Part]]:
        """Those on or below the diagonal. Each of the others is the transpose of one of these."""
        spans = [slice(start, min(start + self.side, self.size)) for start in range(0, self.size, self.side)]
        for index, rows in enumerate(spans):
            for columns in spans[: index + 1]:
                yield rows, columns, self.block(rows, columns) if self.whole is None else self.whole

    def times(self, vectors: Float[Tensor, "*#lead n m"]) -> Float[Tensor, "..."]:
        result = None
        for rows, columns, part in self.lower_blocks():
            if result is None:
                result = part.new_zeros(*part.shape[:-2], self.size, vectors.shape[-1])
            result[..., rows, :] += part @ vectors[..., columns, :]
            if columns != rows:
                result[..., columns, :] += part.mT @ vectors[..., rows, :]
        assert result is not None
        return result

    def row_sums(self) -> Float[Tensor, "*lead n"]:
        return self.times(torch.ones(self.size, 1, dtype=torch.float64, device="cpu"))[..., 0]


def top_eigenvector(
    times: Callable[[Tensor], Tensor], like: Float[Tensor, "*lead n"]
) -> Float[Tensor, "*lead n"]:
    """Of a symmetric operator: directly if it is small, and otherwise by a restarted block Krylov method."""
    size = like.shape[-1]
    if like.numel() * size <= DIRECT_ELEMENTS or size <= _LARGEST_BASIS:
        return torch.linalg.eigh(times(torch.eye(size, dtype=like.dtype, device="cpu")))[1][..., -1]
    generator = torch.Generator().manual_seed(0)
    new = torch.randn(*like.shape, _WIDTH, generator=generator, dtype=like.dtype, device="cpu")
    basis = images = new[..., :0]
    for _ in range(_MOST_PRODUCTS):
        # Twice, since a block that lies almost within the basis is mostly rounding after the first.
        for _ in range(2):
            new = torch.linalg.qr(new - basis @ (basis.mT @ new)).Q
        basis, images = torch.cat([basis, new], -1), torch.cat([images, times(new)], -1)
        values, mixtures = torch.linalg.eigh(basis.mT @ images)
        best = basis @ mixtures[..., -_WIDTH:]
        new = images @ mixtures[..., -_WIDTH:] - best * values[..., None, -_WIDTH:]
        if (new[..., -1].norm(dim=-1) <= 1e-7 * values[..., -1].abs() + 1e-13).all():
            return best[..., -1]
        if basis.shape[-1] >= _LARGEST_BASIS:
            basis, images = (part @ mixtures[..., -_LARGEST_BASIS // 2 :] for part in (basis, images))
    raise HeadwalkError("The spectral order of a long input did not converge. Use order='degree'.")


def symmetrised(scores: Matrices, causal: bool) -> Matrices:
    if not causal:
        return (scores + scores.mT) / 2
    is_lower = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    return torch.where(is_lower, scores, scores.mT)


def _overlaps(blocks: int, size: int) -> Float[Tensor, "blocks size"]:
    """The share of each block that each node covers."""
    starts = torch.arange(blocks, device="cpu")[:, None] * size
    nodes = torch.arange(size, device="cpu") * blocks
    overlaps = torch.minimum(starts + size, nodes + blocks) - torch.maximum(starts, nodes)
    return overlaps.clamp(min=0).double() / size


def _spectral_key(weights: Symmetric) -> Float[Tensor, "*lead n"]:
    """The Fiedler vector, signed so that it rises with the degree."""
    degree = weights.row_sums()
    if weights.size < 2:
        return degree
    # Normalised, or the vector would sit on the few nodes of lowest degree.
    scale = degree.clamp(min=1e-300).rsqrt()[..., None]
    if weights.whole is not None:
        vector = torch.linalg.eigh(scale * weights.whole * scale.mT)[1][..., -2]
    else:
        # The first eigenvector is known, and this sends it to the other end of the spectrum.
        first = (degree / degree.sum(-1, keepdim=True)).sqrt()[..., None]
        vector = top_eigenvector(
            lambda v: scale * weights.times(scale * v) - 2 * first * (first.mT @ v), degree
        )
    vector = vector * scale[..., 0]
    vector = vector - vector.mean(-1, keepdim=True)
    return vector * torch.where((vector * degree).sum(-1, keepdim=True) < 0, -1, 1)


def order_key(weights: Symmetric, order: str) -> Float[Tensor, "*lead n"]:
    """What the orders "degree" and "spectral" sort the nodes by."""
    return weights.row_sums() if order == "degree" else _spectral_key(weights)


def block_means(weights: Symmetric, resolution: int, order: str | Tensor) -> Float[Tensor, "*lead r r"]:
    """Sort the nodes, ascending, and average into equal blocks. Nodes that tie share their places equally."""
    key = order_key(weights, order) if isinstance(order, str) else order.double()
    key = key.contiguous()
    ordered = key.sort(-1).values
    slack = 1e-9 * key.abs().amax(-1, keepdim=True)
    first = torch.searchsorted(ordered, key - slack, side="left")
    last = torch.searchsorted(ordered, key + slack, side="right")
    running = torch.nn.functional.pad(_overlaps(resolution, weights.size).cumsum(1), (1, 0)).T.contiguous()

    def shares(nodes: slice) -> Tensor:
        return (running[last[..., nodes]] - running[first[..., nodes]]) / (last - first)[..., nodes, None]

    def means_of(rows: slice, columns: slice, part: Part) -> Tensor:
        means = shares(rows).mT @ part @ shares(columns)
        return means if rows == columns else means + means.mT

    return reduce(add, starmap(means_of, weights.lower_blocks()))


def _largest_gradients(kernels: Float[Tensor, "n r r"]) -> Float[Tensor, "n"]:
    """Of each kernel's bilinear interpolation on a fine grid. That and a difference are both matrix products."""
    identity = torch.eye(kernels.shape[-1], dtype=kernels.dtype, device="cpu")
    to_grid = interpolate(identity[None], size=_GRID, mode="linear", align_corners=True)[0]
    (to_slope,) = torch.gradient(to_grid, spacing=1 / (_GRID - 1), dim=1)
    squares = []
    # One grid at a time stays in the processor's cache.
    for kernel in kernels:
        down, across = to_slope.T @ kernel @ to_grid, to_grid.T @ kernel @ to_slope
        squares.append(down.square_().addcmul_(across, across).max())
    return torch.stack(squares).sqrt()


def kernel_summaries(kernel: Float[Tensor, "*lead r r"]) -> dict[str, Float[Tensor, "*lead"]]:
    blocks = kernel.shape[-1]
    # Dividing by r gives the spectrum of the kernel as an operator, whatever the resolution.
    eigenvalues = torch.linalg.eigvalsh(kernel).flip(-1) / blocks
    sigma = eigenvalues.abs().sort(-1, descending=True).values
    shares = sigma / sigma.sum(-1, keepdim=True)
    return {
        "kernel_mass": kernel.mean((-1, -2)),
        "effective_rank": (-torch.xlogy(shares, shares).sum(-1)).exp(),
        "top_five_share": sigma[..., :5].square().sum(-1) / sigma.square().sum(-1),
        "spectral_gap": eigenvalues[..., 0] - (eigenvalues[..., 1] if blocks > 1 else 0),
        "largest_gradient": _largest_gradients(kernel.reshape(-1, blocks, blocks)).view(kernel.shape[:-2]),
    }


def blocks_of(
    key: Float[Tensor, "batch n"], real: Bool[Tensor, "batch n"], blocks: int
) -> Int[Tensor, "batch n"]:
    """The block in which each token's middle falls, once they are sorted. Tokens that tie share a block."""
    key = key.masked_fill(~real, torch.inf).contiguous()
    ordered = key.sort(-1).values
    middle = torch.searchsorted(ordered, key, side="left") + torch.searchsorted(ordered, key, side="right")
    return (middle * blocks // (2 * real.sum(-1, keepdim=True))).clamp(max=blocks - 1)


def score_matrices(call: AttentionCall) -> Iterator[Symmetric]:
    """One input's symmetrised scores at a time."""
    attention = call.attention
    visibility = call.attention.visibility
    call.require_one_token_set()
    has_gaps = attention.features & {"before", "irregular_counts", "masked", "score_rewrites"}
    if has_gaps or visibility.after not in (0, None) or call.tokens.past:
        raise NotApplicableError(
            "it does not score every pair: it is sparse, windowed, masked or under your own edit"
        )
    for row, real in enumerate(visibility.query_real):
        slots = real.nonzero()[:, 0]
        yield Symmetric(len(slots), _BLOCK_SIDE, partial(_score_block, attention, row, slots))


def _score_block(
    attention: Attention, row: int, slots: Int[Tensor, "n"], rows: slice, columns: slice
) -> Float[Tensor, "head r c"]:
    def directed(queries: Tensor, keys: Tensor) -> Tensor:
        spans = (slice(int(chosen[0]), int(chosen[-1]) + 1) for chosen in (queries, keys))
        with no_autocast(attention.device):
            scores = Tile(attention, slice(row, row + 1), *spans).scores[0].cpu()
        if scores.shape[1:] != (len(queries), len(keys)):
            scores = scores[:, queries - queries[0]][:, :, keys - keys[0]]
        return scores.double()

    scores = directed(slots[rows], slots[columns])
    causal = attention.visibility.after == 0
    if rows == columns:
        scores = symmetrised(scores, causal)
    elif not causal:
        scores = (scores + directed(slots[columns], slots[rows]).mT) / 2
    if not scores.sum().isfinite():
        raise InputError("A layer has a non-finite score.")
    return scores


def edge_weights_of(scores: Symmetric, centre: Float[Tensor, "*lead"]) -> Symmetric:
    """The matrices with values from 0 to 1 whose limit is the graphon."""
    return replace(scores, block=lambda *spans: (scores.block(*spans) - centre[..., None, None]).sigmoid_())
