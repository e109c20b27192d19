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
from headwalk.hosts.finding.norms import NormForm, epsilons_of, is_norm, norm_forms
from headwalk.tap.checks import tolerance
from headwalk.transport.precision import at_least_fp32

T = TypeVar("T")
ByHead = Float[Tensor, "batch pos head d_head"]
# By each linear layer's place among the candidates.
Outputs = Mapping[int, Tensor]
_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (torch.sigmoid, silu, softplus)
# Enough tokens to tell the candidates apart.
_TRIAL_TOKENS = 64


class HeadNorm(NamedTuple):
    """An RMS norm among the layer's children, over each head's vector or over all the heads together."""

    name: str
    form: NormForm
    is_per_head: bool

    def scale(self, layer: nn.Module, vectors: ByHead) -> Float[Tensor, "batch pos head 1"]:
        (eps,) = epsilons_of(layer.get_submodule(self.name), [torch.finfo(vectors.dtype).eps])
        square = at_least_fp32(vectors).square().mean(-1 if self.is_per_head else (-2, -1), keepdim=True)
        return (square + eps).rsqrt().expand(*vectors.shape[:3], 1)

    def gain(self, layer: nn.Module, heads: int, size: int) -> Float[Tensor, "head d_head"] | None:
        if self.form.gain is None:
            return None
        weight = getattr(unwrapped(layer.get_submodule(self.name)), str(self.form.gain))
        if weight.is_meta:
            raise NotApplicableError(f"the gain of its {self.name} is offloaded")
        return (at_least_fp32(weight) + self.form.offset).view(-1, size).expand(heads, size)

    def applied(self, layer: nn.Module, vectors: ByHead) -> ByHead:
        normed, gain = vectors * self.scale(layer, vectors), self.gain(layer, *vectors.shape[2:])
        return normed if gain is None else normed * gain


def _head_norms(layer: nn.Module, heads: int, size: int) -> Iterator[HeadNorm]:
    """Untrained norms all act alike, so those of q and k come last."""
    norms = [(name, part) for name, part in layer.named_children() if is_norm(part)]
    for name, part in sorted(norms, key=lambda child: child[0][0] in "qk"):
        weight = getattr(unwrapped(part), "weight", None)
        gains = []
        if isinstance(weight, Tensor) and weight.ndim:
            if weight.is_meta or weight.numel() not in (size, heads * size):
                continue
            gains = ["weight"]
        # `scale` asks for the epsilon at each call, so any will do here.
        forms = [form for form in norm_forms(part, gains, [0.0]) if form.bias is None and not form.centres]
        yield from (HeadNorm(name, form, is_per_head) for is_per_head in (True, False) for form in forms)


def _parameters_like(layer: nn.Module, name_pattern: str, size: int) -> list[str]:
    own = layer.named_parameters(recurse=False)
    return [name for name, p in own if re.search(name_pattern, name) and p.numel() == size and not p.is_meta]


def _closest(guesses: Iterator[tuple[T, Tensor]], real: Tensor) -> T | None:
    """The first of the guesses that come nearest, if it is right to rounding."""
    slack = tolerance(real)
    real = at_least_fp32(real).nan_to_num(0, 0, 0)
    best, least = None, slack * float(real.norm())
    for answer, guess in guesses:
        error = float((guess.to(real).nan_to_num(0, 0, 0) - real).norm())
        if error < least:
            best, least = answer, error
    return best


class ValueSource(NamedTuple):
    """v is some columns of a linear layer's output, plus a parameter, then normed or multiplied by a constant."""

    linear: int
    layout: Layout
    shift: str | None = None
    norm: HeadNorm | None = None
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
    batch, groups, keys, size = v.shape
    v = v.transpose(1, 2)
    tried: list[tuple[ValueSource, ByHead]] = []
    count = _TRIAL_TOKENS
    for linear, output in reversed(list(outputs.items())):
        shifts = _parameters_like(owners[linear], "^v|_[vV]$", groups * size)
        for layout, shift in product(layouts(groups), (*shifts, None)):
            source = ValueSource(linear, layout, shift)
            columns = source.unscaled(owners[linear], output, groups, size)
            if columns is None or len(columns) != batch or columns.shape[1] > keys:
                continue
            columns = columns.to(v.device)
            if torch.equal(columns.to(v).nan_to_num(), v[:, -columns.shape[1] :].nan_to_num()):
                return source
            count = min(count, columns.shape[1])
            if isinstance(layout, str):
                tried.append((source, columns))

    def guesses() -> Iterator[tuple[ValueSource, ByHead]]:
        for source, columns in tried:
            layer, columns = owners[source.linear], columns[:, -count:]
            if source.shift is not None:
                yield source, columns
            for norm in _head_norms(layer, groups, size):
                yield source._replace(norm=norm), norm.applied(layer, columns)
            for name, constant in vars(layer).items():
                if isinstance(constant, float):
                    yield source._replace(constant=name), columns * constant

    if (found := _closest(guesses(), v[:, -count:])) is None:
        raise NotApplicableError(
            "its values are not a linear layer's output, nor that under an RMS norm or a constant: a hook, a clamp or "
            "a mix of several changes them on the way"
        )
    return found


class Gate(NamedTuple):
    """A function of some columns of a linear layer's output."""

    linear: int
    layout: Layout
    activation: Callable[[Tensor], Tensor]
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
        return self.activation(at_least_fp32(columns))


class OutputScaling(NamedTuple):
    """The output projection reads z, perhaps normed, perhaps times a gate."""

    norm: HeadNorm | None = None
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
    heads, size = z.shape[2:]
    given = given.reshape(z.shape).to(z.device)
    if torch.equal(given.nan_to_num(), z.to(given).nan_to_num()):
        return OutputScaling()
    # The largest rows, since padding may be all zeros.
    chosen = z.flatten(0, 1).abs().amax((1, 2)).nan_to_num().argsort()[-_TRIAL_TOKENS:]
    tried = {
        n: part.flatten(0, 1)[None, chosen] for n, part in outputs.items() if part.shape[:-1] == z.shape[:2]
    }
    z, given = (part.flatten(0, 1)[None, chosen] for part in (z, given))
    shifts = _parameters_like(layer, "gate", heads)
    gates = {}
    for form in product(tried, ("last", "interleaved"), _ACTIVATIONS, (1, size), (*shifts, None)):
        gate = Gate._make(form)
        if (values := gate.read(layer, tried, heads)) is not None:
            gates[gate] = values

    def guesses() -> Iterator[tuple[OutputScaling, ByHead]]:
        for norm in (None, *_head_norms(layer, heads, size)):
            normed = z if norm is None else norm.applied(layer, z)
            yield OutputScaling(norm), normed
            yield from ((OutputScaling(norm, gate), normed * values) for gate, values in gates.items())

    return _closest(guesses(), given)
