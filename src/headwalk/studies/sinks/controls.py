"""Which tokens `sink_ablation` ablates: the target, and the controls that it is compared with.

Removing any token does some harm, so the target's effect means little alone. A control is as many other tokens, of the
same kinds. All are chosen from a clean run. A random choice is seeded by its input, so batching never changes it.
The last functions here keep the choices for the result: their positions, node types and texts.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwalk._typing import one_of
from headwalk.edits import AblateSink
from headwalk.edits.targets import FIRST, SINK, VIRTUAL, input_hashes, random_slots
from headwalk.engine.graphs import degrees
from headwalk.engine.sinks import lowest_ranked, top_tokens
from headwalk.errors import InputError
from headwalk.record import Tokens
from headwalk.record.facts import Fact
from headwalk.record.hashing import mix
from headwalk.record.inputs import RunInputs
from headwalk.record.token_text import decoded
from headwalk.run.accumulator import Totals
from headwalk.run.sheet import Sheet
from headwalk.select import Mask, Selection, Slots, Word
from headwalk.studies.sinks.ablation_result import CONTROLS
from headwalk.studies.sinks.key_scores import KeyScores, TokenSet
from headwalk.studies.sinks.sheet_values import choose, name_codes, names_by_code, of_chosen

_MEAN_SINK = Word("mean_sink")
_WORDS: dict[str, Selection] = {target.word: target for target in (_MEAN_SINK, SINK, FIRST, VIRTUAL)}
_TEXTS_KEPT = 3
_DIFFER_BY_LAYER = Fact("targets differ by layer")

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

    def aims(self, run: KeyScores, layers: list[int], sheet: Sheet) -> list[Aim]:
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
            slots = {"sink": self._target_slots(scores, sheet)}
            for name in self.controls:
                slots[name] = self._control_slots(name, scores, slots["sink"], sinks, hashes)
            sheet.facts.add(Fact("control rule", "nearest" if scores.is_causal else "uniform"))
            aims.append(Aim(ablated, self.target, slots, sinks))
        return aims

    def _strength(self, scores: TokenSet) -> Float[Tensor, "batch slot"]:
        """What tokens are ranked by: their mean score where that chose the target, and else their highest."""
        by_layer = list(scores.by_layer.values())
        if self.target in (SINK, _MEAN_SINK):
            return torch.stack([by_head.double().mean(1) for by_head in by_layer]).mean(0)
        return torch.cat(by_layer, 1).amax(1)

    def _target_slots(self, scores: TokenSet, sheet: Sheet) -> Slots:
        tokens = scores.tokens
        if self.target == _MEAN_SINK:
            return top_tokens(self._strength(scores), tokens.in_prompt)
        if self.target == SINK:
            # A relation's layer has no sink in a graph that lacks its edges.
            strength = self._strength(scores)
            return top_tokens(strength, tokens.in_prompt & (strength > 0))
        return choose(sheet, self.target, tokens)

    def _control_slots(
        self, name: str, scores: TokenSet, targets: Slots, sinks: Slots, hashes: Hashes | None
    ) -> Slots:
        """As many tokens as the targets, and of the same kinds, where an input has enough."""
        tokens = scores.tokens
        # As in Bismuth's protocol, the node of highest degree may be the sink itself.
        eligible = tokens.real if name == "degree" else tokens.in_prompt & ~targets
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
                is_last = tokens.positions == tokens.lengths_by_slot - 1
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


def keep_ablated(sheet: Sheet, aims: list[Aim], index_of: dict[int, int]) -> None:
    """`index_of` gives each layer's place in the tables. An unused input keeps its target, and has no control."""
    used = sheet["used"]

    def by_layer(members: list[Tensor]) -> Int[Tensor, "batch layer member"]:
        shape = len(used), max(index_of.values()) + 1, max(own.shape[1] for own in members)
        table = torch.full(shape, -1, device="cpu")
        for aim, own in zip(aims, members, strict=True):
            table[:, [index_of[layer] for layer in aim.scores.by_layer], : own.shape[1]] = own[:, None]
        return table

    if len(aims) > 1 or aims[0].target == SINK:
        sheet.facts.add(_DIFFER_BY_LAYER)
    for condition in aims[0].slots:
        members = []
        for aim in aims:
            slots = aim.slots["sink"] if condition == "sink" else aim.slots[condition] & used[:, None]
            members.append(of_chosen(aim.scores.tokens.positions, slots))
        sheet[f"{condition}_position"] = by_layer(members)
    # In heterogeneous graphs, positions count within a node type.
    if aims[0].scores.tokens.by_type:
        codes = name_codes(sheet, aims[0].scores.tokens.slot_types.tolist())[None]
        sheet["sink_type"] = by_layer([of_chosen(codes, aim.slots["sink"]) for aim in aims])
    sheet["target_ids"] = _target_ids(aims, used)


def _target_ids(aims: list[Aim], used: Bool[Tensor, "batch"]) -> Int[Tensor, "batch member"]:
    """A token that several layers chose counts once."""
    ids: list[dict[tuple, int]] = [{} for _ in used]
    for aim in aims:
        tokens = aim.scores.tokens
        if tokens.known_ids is not None:
            for row, slot in (aim.slots["sink"] & used[:, None] & ~tokens.placeholders).nonzero().tolist():
                ids[row][tokens, slot] = int(tokens.known_ids[row, slot])
    rows = [torch.tensor(list(own.values()), dtype=torch.long, device="cpu") for own in ids]
    return pad_sequence(rows, batch_first=True, padding_value=-1)


def ablated_arrays(
    totals: Totals, conditions: list[str], index_of: dict[int, int], are_sets: bool
) -> dict[str, xr.DataArray]:
    """Filled up with -1. There is a dimension `layer` or `member` only where it is needed."""
    width = max(1, totals["sink_position"].shape[2])
    has_layers = _DIFFER_BY_LAYER in totals.facts

    def array(name: str) -> xr.DataArray:
        table = totals[name][:, list(index_of.values())].numpy()
        table = np.pad(table, [(0, 0), (0, 0), (0, width - table.shape[2])], constant_values=-1)
        whole = xr.DataArray(table, dims=("input", "layer", "member"))
        whole = whole.assign_coords(layer=list(index_of)) if has_layers else whole.isel(layer=0)
        return whole if are_sets or width > 1 else whole.isel(member=0)

    arrays = {f"{condition}_position": array(f"{condition}_position") for condition in conditions}
    if "sink_type" in totals:
        codes = array("sink_type")
        names = names_by_code(totals) | {-1: ""}
        arrays["sink_type"] = codes.copy(data=np.vectorize(names.get)(codes.values))
    return arrays


def commonest_texts(totals: Totals, run_inputs: RunInputs) -> list[list[Any]]:
    """Pairs of a token's text and how often it was the target."""
    ids = totals["target_ids"]
    counts = Counter(ids[ids >= 0].tolist()).most_common(_TEXTS_KEPT)
    tokenizer = run_inputs.tokenizer() if counts else None
    return [] if tokenizer is None else [[decoded(tokenizer, [token]), count] for token, count in counts]
