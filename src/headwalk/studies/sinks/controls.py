"""Which tokens `sink_ablation` ablates: the target, and the controls that it is compared with.

Removing any token does some harm, so the target's effect means little alone. A control is as many other tokens, of the
same kinds. All are chosen from a clean run. A random choice is seeded by its input, so batching never changes it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor

from headwalk._typing import one_of
from headwalk.edits import AblateSink
from headwalk.edits.targets import FIRST, SINK, VIRTUAL, input_hashes, random_slots
from headwalk.engine.graphs import degrees
from headwalk.engine.sinks import lowest_ranked, top_tokens
from headwalk.errors import InputError
from headwalk.record import Tokens
from headwalk.record.hashing import mix
from headwalk.select import Lookup, Mask, Selection, Slots, Word
from headwalk.studies.sinks.ablation_result import CONTROLS
from headwalk.studies.sinks.key_scores import KeyScores, TokenSet

_MEAN_SINK = Word("mean_sink")
_WORDS: dict[str, Selection] = {target.word: target for target in (_MEAN_SINK, SINK, FIRST, VIRTUAL)}

Hashes = UInt64[np.ndarray, "batch"]


def parse_target(target: Any) -> Selection:
    if isinstance(target, str) and target == "random":
        raise InputError("The random token is sink_ablation's control, so it cannot be the target too.")
    return Selection.parse(target, "target", _WORDS)


def parse_controls(controls: str | Iterable[str]) -> list[str]:
    names = [controls] if isinstance(controls, str) else list(dict.fromkeys(controls))
    if not names:
        raise InputError("controls is empty. To ablate without a control, use hw.AblateSink in hw.intervene.")
    return [one_of(name, "each of controls", *CONTROLS) for name in names]


@dataclass(frozen=True, eq=False)
class Aim:
    """The tokens to ablate in some layers, which all read one set of tokens."""

    # In those layers alone.
    scores: TokenSet
    target: Selection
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
        own = list(self.scores.only(layers).by_layer)
        if head is not None:
            own = [layer for layer in own if head < self.scores.by_layer[layer].shape[1]]
        slots = self.slots[condition] & used[:, None]
        if not own or not slots.any():
            return []
        # A layer's own sink is chosen again as the edited model runs.
        is_own_sink = condition == "sink" and self.target == SINK
        keys = SINK if is_own_sink else Mask.of(slots, "target", as_run=True)
        return [AblateSink(keys, mode=mode, layers=own, heads=None if head is None else [head])]


@dataclass(frozen=True)
class TokenChoice:
    """The arguments of `sink_ablation` that say which tokens to ablate."""

    target: Selection
    controls: list[str]
    threshold: float | None
    seed: int

    @property
    def word(self) -> str | None:
        """The target, if it is one of the words that only `target=` takes."""
        return next((word for word, target in _WORDS.items() if target == self.target), None)

    def aims(self, run: KeyScores, layers: list[int], lookups: set[Lookup]) -> list[Aim]:
        """One for each set of tokens that these layers read; or for the target "sink", one for each layer."""
        parts = run.sets
        if self.target == SINK:
            parts = [scores.only([layer]) for scores in parts for layer in scores.by_layer]
        hashes = _hashes(run.sets[0]) if "random" in self.controls else None
        aims = []
        for scores in parts:
            ablated = scores.only(layers)
            if not ablated.by_layer:
                continue
            sinks = ablated.sinks_by_head(self.threshold).any(1)
            slots = {"sink": self._target_slots(scores, lookups)}
            for name in self.controls:
                slots[name] = self._control_slots(name, scores, slots["sink"], sinks, hashes)
            aims.append(Aim(ablated, self.target, slots, sinks))
        return aims

    def _strength(self, scores: TokenSet) -> Float[Tensor, "batch slot"]:
        """What tokens are ranked by: their mean score where that chose the target, and else their highest."""
        by_layer = list(scores.by_layer.values())
        if self.target in (SINK, _MEAN_SINK):
            return torch.stack([by_head.double().mean(1) for by_head in by_layer]).mean(0)
        return torch.cat(by_layer, 1).amax(1)

    def _target_slots(self, scores: TokenSet, lookups: set[Lookup]) -> Slots:
        tokens = scores.tokens
        if self.target == _MEAN_SINK:
            return top_tokens(self._strength(scores), tokens.real)
        if self.target == SINK:
            # A relation's layer has no sink in a graph that lacks its edges.
            strength = self._strength(scores)
            return top_tokens(strength, tokens.real & (strength > 0))
        self.target.require_in_range(tokens.as_finished)
        return self.target.within(tokens, lookups)

    def _control_slots(
        self, name: str, scores: TokenSet, targets: Slots, sinks: Slots, hashes: Hashes | None
    ) -> Slots:
        """As many tokens as the targets, and of the same kinds, where an input has enough."""
        tokens = scores.tokens
        # As in Bismuth's protocol, the node of highest degree may be the sink itself.
        eligible = tokens.real if name == "degree" else tokens.real & ~targets
        if tokens.patches is not None and self.word is None:
            eligible = eligible & tokens.in_image
        if name == "random" and tokens.graph is None:
            eligible = eligible & (tokens.positions > 0)

        def like(own_targets: Slots, among: Slots) -> Slots:
            count = own_targets.sum(1, keepdim=True)
            if name == "second_sink":
                return top_tokens(self._strength(scores), among, count)
            if name == "degree":
                return lowest_ranked(-_degrees(tokens), among, count)
            assert hashes is not None
            draws = _draws(tokens, hashes, self.seed)
            if scores.is_causal:
                # Fewer rows see a later token, and none but its own sees the last. So a fair control is a neighbour.
                is_last = tokens.positions == tokens.real.sum(-1, keepdim=True) - 1
                return _nearest(own_targets, among & ~sinks & ~is_last, looks_back=draws % 2 == 0)
            # A single control is then the token that `random_slots` draws.
            return lowest_ranked(
                draws.masked_fill(random_slots(eligible, hashes, self.seed), -1), among, count
            )

        chosen = torch.zeros_like(targets)
        for group in _like_tokens(tokens):
            if group.any():
                chosen |= like(targets & group, eligible & group)
        return chosen


def _like_tokens(tokens: Tokens) -> list[Slots]:
    """Each type of node, or else images and text. A control has as many tokens of each as the target has."""
    if tokens.by_type:
        return [own.in_whole(own.real) for own in tokens.by_type.values()]
    return [tokens.placeholders, ~tokens.placeholders]


def _hashes(scores: TokenSet) -> Hashes:
    tokens = scores.tokens
    hashes = input_hashes(scores.forward, tokens)
    if tokens.numbers is None:
        return hashes
    # One prompt often comes with many images, which should not all get the same control.
    return np.where(tokens.placeholders.any(-1).numpy(), mix(hashes, tokens.numbers.numpy()), hashes)


def _draws(tokens: Tokens, hashes: Hashes, seed: int) -> Int[Tensor, "batch slot"]:
    draws = mix(seed, hashes[:, None], tokens.positions.numpy()) >> np.uint64(1)
    return torch.from_numpy(draws.astype(np.int64))


def _nearest(targets: Slots, eligible: Slots, looks_back: Slots) -> Slots:
    """For each target in turn, the nearest free token on its coin's side, or on the other if that has none."""
    free = eligible.numpy().copy()
    for row, slot in targets.nonzero().tolist():
        slots = free[row].nonzero()[0]
        before = slots[slots < slot][-1:]
        after = slots[slots > slot][:1]
        sides = (before, after) if looks_back[row, slot] else (after, before)
        free[row, np.concatenate(sides)[:1]] = False
    return eligible & ~torch.from_numpy(free)


def _degrees(tokens: Tokens) -> Int[Tensor, "batch slot"]:
    """-1 for a node that the model adds."""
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
    return degrees(tokens.graph.edges, tokens.real).where(given, -1)
