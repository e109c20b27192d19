"""Reads the einsums in a layer's own attention code, so that they can be treated as matmuls and linear layers.

`as_product` reads the einsum of a pattern with its values. A `WeightMap` stands for a projection that is written as an
einsum with a parameter.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.hosts.sharding import as_it_runs

Relayout = Callable[[Tensor], Tensor]


def _terms(equation: str) -> list[str]:
    return re.split(",|->", equation.replace(" ", "").replace("...", "."))


def _move(old: str, new: str) -> Relayout:
    return partial(torch.einsum, f"{old}->{new}".replace(".", "..."))


class Product(NamedTuple):
    """The ways to `[..., query, key]`, `[..., key, d]` and `[..., query, d]`, and back from the last."""

    pattern: Relayout
    values: Relayout
    result: Relayout
    back: Relayout


def as_product(equation: str) -> Product | None:
    if len(terms := _terms(equation)) != 3:
        return None
    pattern, values, result = terms
    key = "".join(s for s in pattern if s in values and s not in result)
    feature = "".join(s for s in values if s not in pattern)
    query = "".join(s for s in pattern if s not in values)[-1:]
    lead = "".join(s for s in pattern if s not in key + query)
    if not len(key) == len(feature) == len(query) == 1 or set(result) != set(lead + query + feature):
        return None
    return Product(
        _move(pattern, lead + query + key),
        _move(values, "".join(s for s in lead if s in values) + key + feature),
        _move(result, lead + query + feature),
        _move(lead + query + feature, result),
    )


class WeightMap(nn.Linear):
    """A parameter of three dimensions, such as `W_V[head, d, d_head]`, seen as the linear layer that it stands for."""

    owner: nn.Module

    def __init__(self, owner: nn.Module, name: str) -> None:
        nn.Module.__init__(self)
        vars(self).update(owner=owner, name=name)
        # The parameter's dimensions that are written, and those that are read. An output's is guessed until it has run.
        shape = self.parameter.shape
        self.axes: tuple[list[int], list[int]] = ([0], [1, 2]) if shape[0] > shape[2] else ([2], [0, 1])

    @property
    def parameter(self) -> Tensor:
        return getattr(self.owner, vars(self)["name"])

    @property
    def weight(self) -> Float[Tensor, "d_out d_in"]:  # type: ignore[override]
        parameter = as_it_runs(self.owner, self.parameter)
        return parameter.permute(*self.axes[0], *self.axes[1]).reshape(-1, self.in_features)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        """Only an output's, since nothing else shows it. A value's is found from v."""
        bias = getattr(self.owner, "b_O", None) if len(self.axes[0]) == 1 else None
        if isinstance(bias, Tensor) and bias.shape == (self.out_features,):
            return as_it_runs(self.owner, bias)
        return None

    @property
    def in_features(self) -> int:  # type: ignore[override]
        return torch.Size(self.parameter.shape[axis] for axis in self.axes[1]).numel()

    @property
    def out_features(self) -> int:  # type: ignore[override]
        return self.parameter.numel() // self.in_features

    def heard(
        self, equation: str, operands: list[Tensor], result: Tensor
    ) -> tuple[Tensor, Tensor, Relayout] | None:
        """What this einsum took and gave, as a linear layer would have, and the way back to the result's layout."""
        place = 1 if operands[1] is self.parameter else 0
        if operands[place] is not self.parameter or len(terms := _terms(equation)) != 3:
            return None
        own, given, written = terms[place], terms[1 - place], terms[2]
        lead = "".join(s for s in given if s not in own)
        read = "".join(s for s in own if s not in written)
        outs = "".join(s for s in own if s in written)
        if len(own) != 3 or not read or set(given) != set(lead + read) or set(written) != set(lead + outs):
            return None
        self.axes = [own.index(s) for s in outs], [own.index(s) for s in read]
        taken = _move(given, lead + read)(operands[1 - place]).flatten(-len(read))
        moved = _move(written, lead + outs)(result)
        output = moved.flatten(-len(outs))

        def back(flat: Tensor) -> Tensor:
            return _move(lead + outs, written)(flat.reshape(moved.shape))

        return taken, output if self.bias is None else output + self.bias, back


def weight_maps(module: nn.Module) -> list[WeightMap]:
    return [WeightMap(module, name) for name, own in module.named_parameters(recurse=False) if own.ndim == 3]
