"""Works out which LayerNorm or RMSNorm a module computes, whichever library it comes from.

A norm's class says little: Gemma's add 1 to their gain, TransformerLens calls its gain `w`, and a user's norm may be a
function inside another module. So `norm_forms` lists every way in which a module's parameters could make a norm, and
`fit_norm` keeps the one that turns what the module took into what it gave.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.hosts.finding.linears import fetched, unwrapped
from headwalk.hosts.sharding import is_under_fsdp, with_whole_parameters
from headwalk.tap import Sublayer
from headwalk.tap.checks import tolerance
from headwalk.tap.introspection import named_parts
from headwalk.transport.frames import Norm
from headwalk.transport.precision import at_least_fp32

States = Float[np.ndarray, "token _"]
Vector = Float[np.ndarray, "_"]
# For a norm that does not say which it has.
_EPSILONS = (1e-5, 1e-6, 2.0**-23, 1e-8, 1e-12)


class NormForm(NamedTuple):
    """The input is normalised, times (gain + offset), plus bias, and all of that times factor.

    It holds no values. `gain` and `bias` are keys into the `parameters` that each method is given.
    """

    gain: Hashable | None
    bias: Hashable | None
    offset: int
    centres: bool
    eps: float
    factor: float = 1.0

    def applied(self, states: States, parameters: Mapping[Any, Vector]) -> States:
        """Without the factor."""
        if self.centres:
            states = states - states.mean(1, keepdims=True)
        result = states / np.sqrt(np.square(states).mean(1, keepdims=True) + self.eps + 1e-300)
        if self.gain is not None:
            result = result * (parameters[self.gain] + self.offset)
        return result if self.bias is None else result + parameters[self.bias]

    def filled_in(self, parameters: Mapping[Any, Float[Tensor, "_"]], device: torch.device | str) -> Norm:
        gain = torch.ones(1, device=device) if self.gain is None else parameters[self.gain] + self.offset
        bias = None if self.bias is None else parameters[self.bias] * self.factor
        return Norm(gain * self.factor, bias, self.eps, self.centres)


def is_norm(module: nn.Module) -> bool:
    """By the name of its class."""
    return any("Norm" in kind.__name__ for kind in type(unwrapped(module)).__mro__)


def may_be_norm(module: nn.Module) -> bool:
    """By its name, or by having only vectors for parameters. A wrapper round a norm and a layer is none."""
    inner = unwrapped(module)
    if is_norm(module):
        return not any(list(child.parameters()) for child in inner.children())
    own = list(inner.parameters(recurse=False))
    return bool(own) and all(parameter.ndim <= 1 for parameter in own) and not inner._modules


def outer_norms(last: Sublayer) -> list[nn.Module]:
    """The norms beside the last layer's list of blocks. The last of them to run is the final norm."""
    for owner in named_parts(last.stack):
        children = [child for child in owner._modules.values() if child is not None]
        lists = [child for child in children if isinstance(child, nn.ModuleList)]
        if any(last.block in blocks._modules.values() for blocks in lists):
            return list(filter(is_norm, children))
    return []


def epsilons_of(module: nn.Module, otherwise: Sequence[float]) -> Sequence[float]:
    """The one that a norm states, if it does."""
    for name in ("eps", "variance_epsilon", "epsilon"):
        if (eps := getattr(unwrapped(module), name, None)) is not None:
            return [float(eps)]
    return otherwise


def vector_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Those of its own parameters that could be a gain or a bias, by name."""
    names = list(module._parameters)
    if is_norm(module):
        # FSDP turns parameters into plain attributes.
        names += ["weight", "bias"]
    found = {}
    for name in dict.fromkeys(names):
        value = getattr(module, name, None)
        if not isinstance(value, Tensor) or not value.is_floating_point():
            continue
        if value.shape.numel() == max(value.shape, default=1):
            with suppress(NotApplicableError):
                found[name] = fetched(module, name)
    return found


def in_float64(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def lengths(states: States) -> Float[np.ndarray, "token"]:
    return np.maximum(np.linalg.norm(states, axis=1), 1e-30)


def norm_forms(
    module: nn.Module, keys: Collection[Hashable], epsilons: Sequence[float]
) -> Iterator[NormForm]:
    """Every norm that the parameters with these keys could make. `epsilons` are tried if the module states none.

    The likeliest come first, since untrained gains and a stream that is already centred leave ties.
    """
    epsilons = epsilons_of(module, epsilons)
    centrings = (False, True) if "rms" in type(unwrapped(module)).__name__.lower() else (True, False)
    for gain, bias in product([*keys, None], repeat=2):
        if gain is None or gain != bias:
            offsets = (0,) if gain is None else (0, 1)
            for rest in product(offsets, centrings, epsilons):
                yield NormForm(gain, bias, *rest)


def fit_norm(
    module: nn.Module,
    parameters: Mapping[Any, Vector],
    given: States,
    result: States,
    slack: float,
    epsilons: Sequence[float] = _EPSILONS,
) -> NormForm | None:
    """The form by which `given` becomes `result`, to within a relative `slack` in the median token."""
    if given.shape != result.shape:
        return None
    keys = [key for key, values in parameters.items() if len(values) in (1, result.shape[1])]
    forms = list(norm_forms(module, keys, epsilons))
    guesses = np.stack([form.applied(given, parameters) for form in forms])
    best_factors = np.median((guesses * result).sum(2) / np.maximum(np.square(guesses).sum(2), 1e-300), 1)
    # A factor is used only if no form fits without one.
    for factors in (np.ones_like(best_factors), best_factors):
        gaps = np.linalg.norm(guesses * factors[:, None, None] - result, axis=2)
        errors = np.median(gaps / lengths(result), 1)
        if errors.min() <= slack:
            likeliest = int(np.argmax(errors <= 1.5 * errors.min() + 3e-7))
            return forms[likeliest]._replace(factor=float(factors[likeliest]))
    return None


@torch.no_grad()
def read_norm(module: nn.Module, like: Float[Tensor, "*lead d"]) -> Norm | None:
    """The norm that gives what the module does to a test vector, or None."""
    width, device = like.shape[-1], like.device
    if any(parameter.numel() not in (1, width) for parameter in unwrapped(module).parameters()):
        return None
    test = (torch.arange(width, device=device).sin() + 1).to(like.dtype).view(1, 1, -1)
    with with_whole_parameters(module):
        own = vector_parameters(unwrapped(module))
        # FSDP's hooks would take this for the start of a call of the model.
        result = at_least_fp32(module.forward(test) if is_under_fsdp(module) else module(test))
    form = fit_norm(
        module,
        {name: in_float64(value).ravel() for name, value in own.items()},
        in_float64(test).reshape(1, -1),
        in_float64(result).reshape(1, -1),
        tolerance(test, result),
        [torch.finfo(like.dtype).eps],
    )
    if form is None or form.factor != 1:
        return None
    return form.filled_in({name: at_least_fp32(own[name]).to(device).flatten() for name in own}, device)
