"""Finds how a layer's values come from its linear layers, and what scales z before the output projection.

Each answer is built from the layer's own parts: its linear layers' outputs, its norms and its constants. The one that
reproduces the layer's first call is kept, by name, and the value path's check then holds it to every call.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from headwalk.errors import NotApplicableError
from headwalk.hosts.finding.linears import Layout, columns_of, layouts, unwrapped
from headwalk.hosts.finding.norms import epsilon_of, is_norm
from headwalk.tap.checks import tolerance
from headwalk.transport.precision import at_least_fp32

T = TypeVar("T")
ByHead = Float[Tensor, "batch pos head d_head"]
# By each linear layer's place among the candidates.
Outputs = Mapping[int, Tensor]
_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (torch.sigmoid, silu, softplus)
# Enough tokens to tell the candidates apart.
_TRIAL_TOKENS = 64
_VALUE_BIAS = re.compile("^v|_[vV]$")


class RmsNorm(NamedTuple):
    name: str
    is_per_head: bool
    # Gemma's add 1 to their gain.
    offset: int

    def scale(self, layer: nn.Module, vectors: ByHead) -> Float[Tensor, "batch pos head 1"]:
        eps = epsilon_of(layer.get_submodule(self.name), vectors.dtype)
        square = at_least_fp32(vectors).square().mean(-1 if self.is_per_head else (-2, -1), keepdim=True)
        return (square + eps).rsqrt().expand(*vectors.shape[:3], 1)

    def gain(self, layer: nn.Module, heads: int, size: int) -> Float[Tensor, "head d_head"] | None:
        if (weight := _gain_of(layer.get_submodule(self.name))) is None:
            return None
        if weight.is_meta:
            raise NotApplicableError(f"the gain of its {self.name} is offloaded")
        return (at_least_fp32(weight) + self.offset).view(-1, size).expand(heads, size)

    def applied(self, layer: nn.Module, vectors: ByHead) -> ByHead:
        gain = self.gain(layer, *vectors.shape[2:])
        return vectors * self.scale(layer, vectors) * (1 if gain is None else gain)


def _gain_of(norm: nn.Module) -> Tensor | None:
    weight = getattr(unwrapped(norm), "weight", None)
    return weight if isinstance(weight, Tensor) and weight.ndim else None


def _norms(layer: nn.Module, heads: int, size: int) -> Iterator[RmsNorm | None]:
    """Untrained norms all act alike, so those of q and k come last."""
    yield None
    for name, part in sorted(layer.named_children(), key=lambda child: child[0][0] in "qk"):
        gain = _gain_of(part) if is_norm(part) else None
        if is_norm(part) and (gain is None or (gain.numel() in (size, heads * size) and not gain.is_meta)):
            yield from (RmsNorm(name, *form) for form in product((True, False), (0, 1)))


def _closest(guesses: Iterator[tuple[T, Tensor]], real: Tensor) -> T | None:
    """The first of the guesses that come nearest, if it is right to rounding."""
    slack, real = tolerance(real), at_least_fp32(real).nan_to_num(0, 0, 0)
    best, least = None, slack * float(real.norm())
    for answer, guess in guesses:
        error = float((guess.to(real).nan_to_num(0, 0, 0) - real[:, -guess.shape[1] :]).norm())
        best, least = (answer, error) if error < least else (best, least)
    return best


class ValueSource(NamedTuple):
    """v is some columns of a linear layer's output, plus a parameter, then normed or multiplied by a constant."""

    linear: int
    layout: Layout
    shift: str | None = None
    norm: RmsNorm | None = None
    constant: str | None = None

    def unscaled(self, layer: nn.Module, output: Tensor, groups: int, size: int) -> ByHead | None:
        columns = columns_of(output, self.layout, groups, size)
        if columns is None or columns.ndim < 4:
            return None
        columns = columns.flatten(1, -3)
        return columns if self.shift is None else columns + getattr(layer, self.shift).view(groups, size)

    def scale(
        self, layer: nn.Module, output: Tensor, groups: int, size: int
    ) -> Float[Tensor, "batch pos group"] | None:
        if self.norm is None or (columns := self.unscaled(layer, output, groups, size)) is None:
            return None
        return self.norm.scale(layer, columns)[..., 0]

    def gain(self, layer: nn.Module, groups: int, size: int) -> Tensor | float | None:
        """What folds into W_V and b_V."""
        if self.constant is not None:
            return getattr(layer, self.constant)
        return None if self.norm is None else self.norm.gain(layer, groups, size)


@torch.no_grad()
def find_values(
    owners: Sequence[nn.Module], outputs: Outputs, v: Float[Tensor, "batch group key d_head"]
) -> ValueSource:
    """`owners` holds the attention module of each candidate, which is an earlier one where values are shared."""
    (batch, groups, keys, size), v = v.shape, v.transpose(1, 2)

    def sources() -> Iterator[ValueSource]:
        for linear in reversed(list(outputs)):
            own = owners[linear].named_parameters(recurse=False)
            shifts = [
                name
                for name, p in own
                if _VALUE_BIAS.search(name) and p.numel() == groups * size and not p.is_meta
            ]
            yield from (ValueSource(linear, *form) for form in product(layouts(groups), (*shifts, None)))

    def plain() -> Iterator[tuple[ValueSource, ByHead]]:
        for source in sources():
            columns = source.unscaled(owners[source.linear], outputs[source.linear], groups, size)
            if columns is not None and len(columns) == batch and columns.shape[1] <= keys:
                yield source, columns.to(v.device)

    def scaled(count: int) -> Iterator[tuple[ValueSource, ByHead]]:
        for source, columns in plain():
            layer = owners[source.linear]
            constants = {name: value for name, value in vars(layer).items() if isinstance(value, float)}
            if (columns := columns[:, -count:]).shape[1] == count and isinstance(source.layout, str):
                if source.shift is not None:
                    yield source, columns
                for norm in filter(None, _norms(layer, groups, size)):
                    yield source._replace(norm=norm), norm.applied(layer, columns)
                yield from ((source._replace(constant=name), columns * c) for name, c in constants.items())

    for source, columns in plain():
        if torch.equal(columns.to(v).nan_to_num(), v[:, -columns.shape[1] :].nan_to_num()):
            return source
    count = min([_TRIAL_TOKENS, *(columns.shape[1] for _, columns in plain())])
    if (found := _closest(scaled(count), v[:, -count:])) is None:
        raise NotApplicableError(
            "its values are not a linear layer's output, nor that under an RMS norm or a constant: a hook, a clamp or "
            "a mix of several changes them on the way"
        )
    return found


class Gate(NamedTuple):
    """A function of some columns of a linear layer's output."""

    linear: int
    layout: Layout
    activation: int
    # 1, or the head's size.
    size: int
    # A parameter with one number for each head, added before the function.
    shift: str | None

    def read(
        self, layer: nn.Module, outputs: Outputs, heads: int
    ) -> Float[Tensor, "batch pos head _"] | None:
        if (columns := columns_of(outputs[self.linear], self.layout, heads, self.size)) is None:
            return None
        columns = columns if self.shift is None else columns + getattr(layer, self.shift).view(heads, 1)
        return _ACTIVATIONS[self.activation](at_least_fp32(columns))


class OutputScaling(NamedTuple):
    """The output projection reads z, perhaps normed, perhaps times a gate."""

    norm: RmsNorm | None = None
    gate: Gate | None = None

    def read(
        self, layer: nn.Module, outputs: Outputs, z: ByHead
    ) -> tuple[Float[Tensor, "batch pos head _"] | None, Float[Tensor, "head d_head"] | None]:
        """The record's gate, and the gain that folds into W_O."""
        gate = None if self.gate is None else self.gate.read(layer, outputs, z.shape[2])
        if self.norm is None:
            return gate, None
        scale = self.norm.scale(layer, z)
        return scale if gate is None else gate * scale, self.norm.gain(layer, *z.shape[2:])


@torch.no_grad()
def find_output_scaling(layer: nn.Module, outputs: Outputs, z: ByHead, given: Tensor) -> OutputScaling | None:
    """From what the output projection was `given`. None where nothing fits, or a z of zeros cannot tell."""
    if given.numel() != z.numel() or not z.any():
        return None
    given, (heads, size) = given.reshape(z.shape).to(z.device), z.shape[2:]
    if torch.equal(given.nan_to_num(), z.to(given).nan_to_num()):
        return OutputScaling()
    # The largest rows, since padding may be all zeros.
    chosen = z.flatten(0, 1).abs().amax((1, 2)).nan_to_num().argsort()[-_TRIAL_TOKENS:]
    tried = {
        n: part.flatten(0, 1)[None, chosen] for n, part in outputs.items() if part.shape[:-1] == z.shape[:2]
    }
    z, given = (part.flatten(0, 1)[None, chosen] for part in (z, given))
    own = layer.named_parameters(recurse=False)
    shifts = [name for name, part in own if "gate" in name and part.numel() == heads and not part.is_meta]
    forms = product(tried, ("last", "interleaved"), range(len(_ACTIVATIONS)), (1, size), (*shifts, None))
    read = ((gate := Gate(*form), gate.read(layer, tried, heads)) for form in forms)  # type: ignore[arg-type]
    gates = {gate: values for gate, values in read if values is not None}

    def guesses() -> Iterator[tuple[OutputScaling, ByHead]]:
        for norm in _norms(layer, heads, size):
            normed = z if norm is None else norm.applied(layer, z)
            yield OutputScaling(norm), normed
            yield from ((OutputScaling(norm, gate), normed * values) for gate, values in gates.items())

    return _closest(guesses(), given)
