"""One call of the model that keeps every token's score in every head, as `engine/sinks.py` defines it.

`sink_ablation`, `norm_sweep` and `sink_tokens` all begin a batch with this call. They follow a token through the
layers, so the layers are grouped by the tokens that they read.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.engine.sinks import chance_scores, key_scores, sink_bar
from headwalk.errors import InputError, UnsupportedModelError
from headwalk.hosts import Host
from headwalk.record import AttentionCall, Tokens, Visibility
from headwalk.run.sheet import Sheet, given_lengths
from headwalk.studies.experiment import Experiment, require_first_visit
from headwalk.tap import Forward, Sublayer


@dataclass(eq=False)
class TokenSet:
    """The scores of some tokens, in the layers that read them. An encoder-decoder has two such sets."""

    forward: Forward
    tokens: Tokens
    by_layer: dict[int, Float[Tensor, "batch head slot"]] = field(default_factory=dict)
    chance: dict[int, Float[Tensor, "batch mask_head slot"]] = field(default_factory=dict)
    # The layers' masks, but for the causal ones.
    seeing_ahead: set[Visibility] = field(default_factory=set)

    @property
    def is_causal(self) -> bool:
        """Text with images counts, though an image's tokens may see each other."""
        return not self.seeing_ahead or bool(self.tokens.placeholders.any())

    def only(self, layers: Iterable[int]) -> "TokenSet":
        return replace(
            self, by_layer={layer: self.by_layer[layer] for layer in layers if layer in self.by_layer}
        )

    def after(self, earlier: "TokenSet") -> "TokenSet":
        """With another run's scores for the layers that this one skipped."""
        return replace(self, by_layer=earlier.by_layer | self.by_layer, chance=earlier.chance | self.chance)

    def is_sink(self, layer: int, threshold: float | None) -> Bool[Tensor, "batch head slot"]:
        return self.by_layer[layer] > sink_bar(threshold, self.chance[layer])

    def sinks_by_head(self, threshold: float | None) -> Bool[Tensor, "batch all_heads slot"]:
        return torch.cat([self.is_sink(layer, threshold) for layer in self.by_layer], 1)


class KeyScores:
    """Listens to one run of the model, and sorts its layers by the tokens that they read."""

    def __init__(self) -> None:
        self._sets: dict[Any, TokenSet] = {}
        # Each layer's number of heads.
        self.heads: dict[int, int] = {}

    @property
    def sets(self) -> list[TokenSet]:
        """The input's own tokens come first."""
        return list(self._sets.values())

    def add(self, forward: Forward, sublayer: Sublayer, call: AttentionCall) -> None:
        require_first_visit(call, sublayer.layer in self.heads)
        own = self._set_for(forward, sublayer, call)
        attention = call.attention
        rows = attention.visibility.query_real & call.tokens.in_prompt
        own.by_layer[sublayer.layer] = call.key_tokens.in_whole(key_scores(attention, rows))
        own.chance[sublayer.layer] = call.key_tokens.in_whole(chance_scores(attention, rows))
        if attention.visibility.after != 0:
            own.seeing_ahead.add(attention.visibility)
        self.heads[sublayer.layer] = attention.shape[1]

    def _set_for(self, forward: Forward, sublayer: Sublayer, call: AttentionCall) -> TokenSet:
        tokens = call.key_tokens.whole or call.key_tokens
        is_cross = call.source_tokens is not None and tokens.graph is None
        if is_cross:
            for (stack, _, _), known in self._sets.items():
                if stack is not sublayer.stack and torch.equal(known.tokens.real, tokens.real):
                    return known
        return self._sets.setdefault((sublayer.stack, is_cross, tokens.slots), TokenSet(forward, tokens))

    def among(self, layers: list[int] | None, host: Host) -> list[int]:
        """The chosen layers, or else all. Only a run shows them all, since a layer that runs twice is two."""
        if layers is None:
            return list(self.heads)
        for sublayer in host.select(layers):
            if sublayer.layer not in self.heads:
                idle = "did not run, since a decoder needs labels" if host.has_decoder else "did not run"
                reason = self.sets[0].forward.passed_over.get(sublayer.name, idle)
                raise UnsupportedModelError(f"Layer {sublayer.layer} ({sublayer.name}) {reason}.")
        return layers


def scored_run(
    experiment: Experiment,
    batch: Batch,
    sheet: Sheet | None = None,
    sublayers: list[Sublayer] | None = None,
    **options: Any,
) -> tuple[KeyScores, Any]:
    """These layers' key scores or else all, and the model's output. The arguments are as for `Experiment.listen`."""
    host = experiment.host
    if len({sublayer.stack for sublayer in host.sublayers}) > 1 and not host.has_decoder:
        raise UnsupportedModelError(
            "This experiment follows one token through every layer, but the model has several sets of tokens. "
            "Pass one of its parts, such as model.encoder, or use hw.intervene."
        )
    run = KeyScores()
    sublayers = sublayers or host.sublayers
    output = experiment.listen(batch, sublayers, run.add, sheet, **options)
    needed = {s.layer for s in sublayers if not s.is_optional} & set(host.text_layers)
    if not run.heads or needed - run.heads.keys():
        raise InputError("forward= must run every layer of the model.")
    if sheet is not None:
        # The first layer's queries may be learned ones, so the input's own tokens are its keys.
        sheet.lengths = given_lengths(run.sets[0].tokens)
        for own in run.sets:
            sheet.unmeasured |= {name: f"it {reason}" for name, reason in own.forward.passed_over.items()}
    return run, output
