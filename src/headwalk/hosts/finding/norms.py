"""Reads a LayerNorm or an RMSNorm, of any library, as a linear map at a fixed scale."""

from itertools import product
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.hosts.finding.linears import unwrapped
from headwalk.tap import Sublayer
from headwalk.tap.checks import tolerance
from headwalk.tap.introspection import named_parts
from headwalk.transport.frames import Norm
from headwalk.transport.precision import at_least_fp32


def _first(module: nn.Module, *names: str) -> Any:
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)


def is_norm(module: nn.Module) -> bool:
    return any("Norm" in kind.__name__ for kind in type(unwrapped(module)).__mro__)


def stated_epsilon(norm: nn.Module) -> float | None:
    eps = _first(unwrapped(norm), "eps", "variance_epsilon", "epsilon")
    return None if eps is None else float(eps)


def epsilon_of(norm: nn.Module, dtype: torch.dtype) -> float:
    eps = stated_epsilon(norm)
    return torch.finfo(dtype).eps if eps is None else eps


def outer_norms(last: Sublayer) -> list[nn.Module]:
    """The norms beside the last layer's list of blocks. The last of them to run is the final norm."""
    for owner in named_parts(last.stack):
        children = [child for child in owner._modules.values() if child is not None]
        if any(
            isinstance(child, nn.ModuleList) and last.block in child._modules.values() for child in children
        ):
            return list(filter(is_norm, children))
    return []


@torch.no_grad()
def read_norm(module: nn.Module, like: Float[Tensor, "*lead d"]) -> Norm | None:
    """The form that gives what the module does to a test vector, or None. Gemma's, for one, add 1 to their gain."""
    inner, width = unwrapped(module), like.shape[-1]
    gain, bias = _first(inner, "weight", "w"), _first(inner, "bias", "b")
    if any(part is not None and (part.shape != (width,) or part.is_meta) for part in (gain, bias)):
        return None
    gain, bias = (
        torch.full((width,), fill, device=like.device)
        if part is None
        else at_least_fp32(part.detach()).to(like.device)
        for part, fill in ((gain, 1.0), (bias, 0.0))
    )
    test = (torch.arange(width, device=like.device).sin() + 1).to(like.dtype).view(1, 1, -1)
    result = at_least_fp32(module(test)).to(like.device)
    for centres, shift in product((True, False), (0, 1)):
        norm = Norm(gain + shift, bias, epsilon_of(module, like.dtype), centres)
        if (
            result.shape == test.shape
            and (norm.whole(test) - result).norm() <= tolerance(test, result) * result.norm()
        ):
            return norm
    return None
