"""How far a model's output moves, which is the metric "loss" where the output has no loss to measure."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record import Tokens
from headwalk.studies.metrics.base import OWN_METRIC
from headwalk.studies.metrics.predictions import OutputTokens
from headwalk.studies.metrics.reading import logits_in
from headwalk.transport.precision import at_least_fp32


def _main_tensors(output: Any, tokens: Tokens) -> dict[str | None, Tensor]:
    """The logits or the first states. A heterogeneous graph may have a tensor for each node type."""
    output = logits_in(output)
    if isinstance(output, Mapping) and output and output.keys() <= tokens.by_type.keys():
        return {name: at_least_fp32(part) for name, part in output.items() if isinstance(part, Tensor)}
    if isinstance(output, Mapping):
        output = list(output.values())
    parts = output if isinstance(output, list | tuple) else [output]
    for part in parts:
        if isinstance(part, Tensor) and part.is_floating_point() and (part.ndim or tokens.size == 1):
            return {None: at_least_fp32(torch.atleast_1d(part))}
    raise InputError(f"The model gave a {type(output).__name__}, with no tensor to compare. {OWN_METRIC}")


def _node_counts(tokens: Tokens, node_type: str | None) -> list[Tensor]:
    """How many rows each graph might have in an output with one row for each node."""
    if node_type is not None:
        return [tokens.by_type[node_type].real.sum(1)]
    if tokens.graph is None:
        return []
    counts = [own.real.sum(1) for own in (tokens, *tokens.by_type.values())]
    return [*counts, counts[0] - sum(tokens.graph.added or (1,))]


def _squared_norms(values: Tensor, node_type: str | None, seen: OutputTokens) -> Float[Tensor, "batch"]:
    """Of each input's own part of an output, without its padding."""
    values = seen.by_input(values)
    tokens = seen.tokens
    if values.ndim > 2 and values.shape[:2] == tokens.real.shape:
        return values.flatten(2).square().sum(-1).cpu().double().where(tokens.real, 0).sum(1)
    rows = values.reshape(len(values), -1).square().sum(1).cpu().double()
    if tokens.size == 1:
        return rows.sum(0, keepdim=True)
    if len(rows) == tokens.size and node_type is None:
        return rows
    fitting = {
        tuple(counts.tolist()) for counts in _node_counts(tokens, node_type) if counts.sum() == len(rows)
    }
    if len(fitting) != 1:
        raise InputError(
            f"The model's output has shape {list(values.shape)}, which does not show each of the batch's "
            f"{tokens.size} inputs' own part. Pass batch_size=1, or a metric. {OWN_METRIC}"
        )
    return torch.stack([part.sum() for part in rows.split(list(fitting.pop()))])


def output_change(clean: Any, seen: OutputTokens) -> Callable[[Any], Float[Tensor, "batch"]]:
    """For each input, norm(output - clean) / norm(clean)."""
    tokens = seen.tokens
    before = _main_tensors(clean, tokens)

    def norms(parts: dict[str | None, Tensor]) -> Tensor:
        return torch.stack([_squared_norms(part, name, seen) for name, part in parts.items()]).sum(0).sqrt()

    size = norms(before)

    def change(output: Any) -> Float[Tensor, "batch"]:
        after = _main_tensors(output, tokens)
        return norms({name: after[name] - part for name, part in before.items()}) / size

    return change
