"""Which tokens `sink_ablation` ablates: the target, and the controls that it is compared with."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk._typing import one_of
from headwalk.engine.graphs import degrees
from headwalk.errors import InputError
from headwalk.experiments.trials import KeyScores
from headwalk.interventions.choices import Target, input_hashes, random_slots
from headwalk.record import Tokens
from headwalk.record.hashing import mix
from headwalk.record.selection import Lookup, Selection, Slots
from headwalk.report.ablation import CONTROLS

# Symmetric nodes score alike but for rounding, which changes with the batch. Scores this close are a tie.
_TIE = 1e-5

Order = Int[Tensor, "batch slot"]


def parse_target(target: Any) -> Target:
    if not isinstance(target, str):
        return Target.parse(target)
    if target == "random":
        raise InputError("The random token is sink_ablation's control, so it cannot be the target too.")
    try:
        return Target(target) if target == "mean_sink" else Target.parse(target)
    except InputError:
        raise InputError(
            "target is 'sink', 'mean_sink', 'first', 'virtual', a position, a mask or a selector such as 'image' or "
            f"hw.matching(text), not {target!r}."
        ) from None


def parse_controls(controls: str | Iterable[str]) -> list[str]:
    names = [controls] if isinstance(controls, str) else list(dict.fromkeys(controls))
    if not names:
        raise InputError("controls is empty. To ablate without a control, use hw.AblateSink in hw.intervene.")
    return [one_of(name, "each of controls", *CONTROLS) for name in names]


def highest_key_scores(scores: KeyScores, layers: Iterable[int]) -> Float[Tensor, "batch slot"]:
    return torch.stack([scores.by_layer[layer].amax(1) for layer in layers]).amax(0)


def _strength(scores: KeyScores, target: Target) -> Float[Tensor, "batch slot"]:
    if target.choice != "mean_sink":
        return highest_key_scores(scores, scores.by_layer)
    return torch.stack([of_layer.double().mean(1) for of_layer in scores.by_layer.values()]).mean(0)


def _ranked(sizes: Float[Tensor, "batch slot"]) -> Order:
    """The largest first, and of those that tie, the earliest."""
    ordered, order = sizes.sort(dim=1, descending=True)
    ranks = pad((ordered[:, 1:] < ordered[:, :-1] * (1 - _TIE)).cumsum(1), (1, 0))
    return torch.zeros_like(ranks).scatter(1, order, ranks).argsort(dim=1, stable=True)


def _leading(order: Order, eligible: Slots, count: Int[Tensor, "batch 1"] | int) -> Slots:
    in_order = eligible.gather(1, order)
    return torch.zeros_like(eligible).scatter(1, order, in_order & (in_order.cumsum(1) <= count))


def target_slots(scores: KeyScores, target: Target, seed: int, lookups: set[Lookup]) -> Slots:
    if target.choice == "mean_sink":
        return _leading(_ranked(_strength(scores, target)), scores.tokens.real, 1)
    if target.choice == "sink":
        top = _strength(scores, target).argmax(-1, keepdim=True)
        return scores.tokens.real & (torch.arange(scores.tokens.slots, device="cpu") == top)
    return target.slots(scores.forward, scores.tokens, seed, lookups)


def _shuffled(scores: KeyScores, eligible: Slots, seed: int) -> Order:
    """It begins with the token that `random_slots` draws."""
    tokens, hashes = scores.tokens, input_hashes(scores.forward, scores.tokens)
    # One prompt often comes with many images, which should not all get the same control.
    if tokens.numbers is not None:
        hashes = np.where(tokens.placeholders.any(-1).numpy(), mix(hashes, tokens.numbers.numpy()), hashes)
    keys = torch.from_numpy(
        (mix(seed, hashes[:, None], tokens.positions.numpy()) >> np.uint64(1)).astype(np.int64)
    )
    return keys.masked_fill(random_slots(eligible, hashes, seed), -1).argsort(dim=1, stable=True)


def _by_degree(tokens: Tokens) -> Order:
    refusal = (
        "The control 'degree' is the node with the most neighbours, but {}. Choose 'random' or 'second_sink'."
    )
    if tokens.graph is None:
        raise InputError(refusal.format("these inputs are not graphs"))
    if tokens.by_type:
        raise InputError(refusal.format("in a heterogeneous graph each relation has its own degrees"))
    given = tokens.given_nodes
    if tokens.graph.edges is None:
        raise InputError(refusal.format("these graphs have no edge_index"))
    return (
        degrees(tokens.graph.edges, tokens.real).where(given, -1).argsort(dim=1, descending=True, stable=True)
    )


def _kinds(tokens: Tokens) -> list[Slots]:
    """A control has as many tokens of each of these as the target has."""
    types = [own.in_whole(own.real) for own in tokens.by_type.values()]
    return types or [tokens.placeholders, ~tokens.placeholders]


def control_slots(name: str, scores: KeyScores, sinks: Slots, target: Target, seed: int) -> Slots:
    """As many tokens as there are sinks, and of the same kinds; or none, where an input has too few."""
    tokens = scores.tokens
    # As in Bismuth's protocol, the node of highest degree may be the sink itself.
    eligible = tokens.real if name == "degree" else tokens.real & ~sinks
    if tokens.patches is not None and isinstance(target.choice, Selection):
        eligible = eligible & tokens.in_image
    if name == "random":
        eligible = eligible & (tokens.positions > 0) if tokens.graph is None else eligible
        order = _shuffled(scores, eligible, seed)
    else:
        order = _by_degree(tokens) if name == "degree" else _ranked(_strength(scores, target))
    control = torch.zeros_like(sinks)
    for kind in _kinds(tokens):
        control |= _leading(order, eligible & kind, (sinks & kind).sum(1, keepdim=True))
    return control & (control.sum(1) == sinks.sum(1))[:, None]
