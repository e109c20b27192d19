"""Which tokens `sink_ablation` ablates: the target, and the controls that it is compared with."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor
from torch.nn.functional import pad

from headwalk._typing import one_of
from headwalk.edits import AblateSink
from headwalk.edits.choices import Target, highest_slots, input_hashes, random_slots
from headwalk.engine.graphs import degrees
from headwalk.errors import InputError
from headwalk.record import Tokens
from headwalk.record.hashing import mix
from headwalk.select.selection import Lookup, Places, Selection, Slots
from headwalk.studies.sinks.ablation_result import CONTROLS
from headwalk.studies.sinks.key_scores import KeyScores, TokenSet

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
            "target is 'mean_sink', 'sink', 'first', 'virtual', a position, a mask or a selector such as 'image' or "
            f"hw.matching(text), not {target!r}."
        ) from None


def parse_controls(controls: str | Iterable[str]) -> list[str]:
    names = [controls] if isinstance(controls, str) else list(dict.fromkeys(controls))
    if not names:
        raise InputError("controls is empty. To ablate without a control, use hw.AblateSink in hw.intervene.")
    return [one_of(name, "each of controls", *CONTROLS) for name in names]


def _strength(scores: TokenSet, target: Target) -> Float[Tensor, "batch slot"]:
    if target.choice in ("sink", "mean_sink"):
        return torch.stack([of_layer.double().mean(1) for of_layer in scores.by_layer.values()]).mean(0)
    return torch.cat(list(scores.by_layer.values()), 1).amax(1)


def _ranked(sizes: Float[Tensor, "batch slot"]) -> Order:
    """The largest first, and of those that tie, the earliest."""
    ordered, order = sizes.sort(dim=1, descending=True)
    ranks = pad((ordered[:, 1:] < ordered[:, :-1] * (1 - _TIE)).cumsum(1), (1, 0))
    return torch.zeros_like(ranks).scatter(1, order, ranks).argsort(dim=1, stable=True)


def _leading(order: Order, eligible: Slots, count: Int[Tensor, "batch 1"] | int) -> Slots:
    in_order = eligible.gather(1, order)
    return torch.zeros_like(eligible).scatter(1, order, in_order & (in_order.cumsum(1) <= count))


def _target_slots(scores: TokenSet, target: Target, seed: int, lookups: set[Lookup]) -> Slots:
    if target.choice == "mean_sink":
        return _leading(_ranked(_strength(scores, target)), scores.tokens.real, 1)
    if target.choice == "sink":
        (of_layer,) = scores.by_layer.values()
        return highest_slots(scores.tokens, of_layer.mean(1)) & (of_layer.amax(1) > 0)
    return target.slots(scores.forward, scores.tokens, seed, lookups)


def _seeds(scores: TokenSet) -> UInt64[np.ndarray, "batch"]:
    tokens, hashes = scores.tokens, input_hashes(scores.forward, scores.tokens)
    if tokens.numbers is None:
        return hashes
    # One prompt often comes with many images, which should not all get the same control.
    return np.where(tokens.placeholders.any(-1).numpy(), mix(hashes, tokens.numbers.numpy()), hashes)


def _draws(tokens: Tokens, hashes: UInt64[np.ndarray, "batch"], seed: int) -> Int[Tensor, "batch slot"]:
    draws = mix(seed, hashes[:, None], tokens.positions.numpy()) >> np.uint64(1)
    return torch.from_numpy(draws.astype(np.int64))


def _shuffled(tokens: Tokens, eligible: Slots, hashes: UInt64[np.ndarray, "batch"], seed: int) -> Order:
    """It begins with the token that `random_slots` draws."""
    draws = _draws(tokens, hashes, seed).masked_fill(random_slots(eligible, hashes, seed), -1)
    return draws.argsort(dim=1, stable=True)


def _nearest(targets: Slots, eligible: Slots, looks_back: Slots) -> Slots:
    """For each target in turn, the nearest free token on its coin's side, or on the other if that has none."""
    free = eligible.numpy().copy()
    for row, slot in targets.nonzero().tolist():
        slots = free[row].nonzero()[0]
        before, after = slots[slots < slot][-1:], slots[slots > slot][:1]
        sides = (before, after) if looks_back[row, slot] else (after, before)
        free[row, np.concatenate(sides)[:1]] = False
    return eligible & ~torch.from_numpy(free)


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


def _control_slots(
    name: str, scores: TokenSet, chosen: Slots, sinks: Slots, target: Target, hashes: np.ndarray, seed: int
) -> Slots:
    """As many tokens as the target's `chosen` ones, and of the same kinds, where an input has enough."""
    tokens = scores.tokens
    # As in Bismuth's protocol, the node of highest degree may be the sink itself.
    eligible = tokens.real if name == "degree" else tokens.real & ~chosen
    if tokens.patches is not None and isinstance(target.choice, Selection):
        eligible = eligible & tokens.in_image
    if name == "random" and tokens.graph is None:
        eligible = eligible & (tokens.positions > 0)
    if name == "random" and scores.is_causal:
        # Fewer rows see a later token, and none but its own sees the last. So a fair control is a neighbour.
        eligible = eligible & ~sinks & (tokens.positions < tokens.real.sum(-1, keepdim=True) - 1)
        looks_back = _draws(tokens, hashes, seed) % 2 == 0
        parts = [_nearest(chosen & kind, eligible & kind, looks_back) for kind in _kinds(tokens)]
        return torch.stack(parts).any(0)
    if name == "random":
        order = _shuffled(tokens, eligible, hashes, seed)
    else:
        order = _by_degree(tokens) if name == "degree" else _ranked(_strength(scores, target))
    parts = [
        _leading(order, eligible & kind, (chosen & kind).sum(1, keepdim=True)) for kind in _kinds(tokens)
    ]
    return torch.stack(parts).any(0)


@dataclass(frozen=True, eq=False)
class Aim:
    """The tokens to ablate in some layers, which all read one set of tokens."""

    # In those layers alone.
    scores: TokenSet
    target: Target
    # By condition: "sink" for the target, and each control's name.
    slots: dict[str, Slots]
    # The tokens that are a sink in some head of those layers.
    sinks: Slots

    @property
    def has_controls(self) -> Bool[Tensor, "batch"]:
        sizes = torch.stack([slots.sum(-1) for slots in self.slots.values()])
        return (sizes == sizes[0]).all(0)

    def edits(
        self, condition: str, mode: str, layers: list[int], head: int | None, used: Bool[Tensor, "batch"]
    ) -> list[AblateSink]:
        """The edit for those of these layers that are its own and have that head, if there are any."""
        own = [n for n, scores in self.scores.only(layers).by_layer.items() if (head or 0) < scores.shape[1]]
        slots = self.slots[condition] & used[:, None]
        if not own or not slots.any():
            return []
        is_own_choice = condition == "sink" and self.target.choice == "sink"
        keys = "sink" if is_own_choice else replace(Places.of(slots, "target"), as_run=True)
        return [AblateSink(keys, mode=mode, layers=own, heads=None if head is None else [head])]


def aims_in(
    run: KeyScores,
    layers: list[int],
    target: Target,
    controls: list[str],
    threshold: float | None,
    seed: int,
    lookups: set[Lookup],
) -> list[Aim]:
    """One for each set of tokens that these layers read; or for the target "sink", one for each layer."""
    parts = run.sets
    if target.choice == "sink":
        parts = [scores.only([layer]) for scores in parts for layer in scores.by_layer]
    hashes, aims = _seeds(run.sets[0]) if "random" in controls else np.zeros(0), []
    for scores in parts:
        if not (ablated := scores.only(layers)).by_layer:
            continue
        chosen, sinks = _target_slots(scores, target, seed, lookups), ablated.sinks_by_head(threshold).any(1)
        slots = {name: _control_slots(name, scores, chosen, sinks, target, hashes, seed) for name in controls}
        aims.append(Aim(ablated, target, {"sink": chosen, **slots}, sinks))
    return aims
