"""Each input's set of sinks, such as a ViT's high-norm patches. After Darcet et al. (arXiv 2309.16588)."""

import math
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk._typing import Indices, Positions, checked, one_of
from headwalk.captures import Connection
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import open_host, with_progress
from headwalk.engine.sinks import sink_bar
from headwalk.errors import InputError, warn
from headwalk.record import AttentionCall, Tokens
from headwalk.record.fingerprints import digest
from headwalk.record.token_text import decoded
from headwalk.run.loop import over_batches
from headwalk.select.nodes import ByType
from headwalk.select.per_input import Each
from headwalk.select.selection import Lookup, Places, Selection, require_matched, sought
from headwalk.signals import shielded
from headwalk.studies.sinks.key_scores import scores_and_chance
from headwalk.studies.trials import Runner, Trials, require_first_visit
from headwalk.transport.precision import at_least_fp32

_RATIO = 5.0
_TYPES = {
    "input": "int64",
    "position": "int64",
    "token": "object",
    "id": "Int64",
    "layer": "int64",
    "ratio": "float64",
    "attention": "float64",
}


@dataclass(frozen=True, repr=False)
class FoundSinks(Each):
    """From `find_sinks`: a selector of each input's sinks, for the same inputs in the same order.

    Attributes:
        table: A row for each sink, with its `input`, `position`, `token` and `id`; a heterogeneous
            graph's `token` is the node type. `layer` is where its `ratio` was
            highest, and `attention` is its mean score over that layer's heads. The table's `attrs` say how many
            `inputs` it covers, and whether it was `interrupted`.
    """

    table: pd.DataFrame = field(default_factory=pd.DataFrame, compare=False)


def _usual_attention(
    scores: Float[Tensor, "batch slot"], chance: Float[Tensor, "batch slot"]
) -> Float[Tensor, "batch slot"]:
    """Each token's part of the candidates' attention, if it were uniform. The others' scores are NaN.

    It is never less than the mean. So few rows see a late token that its own would make it stand out.
    """
    mean_chance = chance.where(~scores.isnan(), torch.nan).nanmean(1, keepdim=True)
    return scores.nanmean(1, keepdim=True) * (chance / mean_chance).clamp(min=1)


class _Peaks:
    """For one batch: each token's highest ratio in any layer, with that layer and the token's attention there."""

    tokens: Tokens

    def __init__(
        self, by: str, among: Selection | None, queries: Selection | None, lookups: set[Lookup]
    ) -> None:
        self._by, self._among, self._queries, self._lookups = by, among, queries, lookups
        # Each token's ratio, its attention, and 1 if that makes it a sink by the rule of `Sinks`.
        self._layers: dict[int, Float[Tensor, "3 batch slot"]] = {}

    def _chosen(self, selection: Selection | None, name: str, tokens: Tokens) -> Bool[Tensor, "batch slot"]:
        if selection is None:
            return tokens.real
        selection.require_in_range(tokens.as_finished)
        chosen = selection.within(tokens, self._lookups)
        self._lookups |= sought(f"{name}={selection}", chosen)
        return chosen

    def listen(self, layer: int, call: AttentionCall, edits: tuple[str, ...]) -> None:
        require_first_visit(call, layer in self._layers)
        tokens = call.tokens if self._by == "norm" else call.key_tokens
        whole = tokens.whole or tokens
        if self._layers and not torch.equal(whole.real, self.tokens.real):
            raise InputError("The layers differ in their tokens. Choose like ones with layers=.")
        self.tokens = whole
        candidates = self._chosen(self._among, "among", tokens)
        rows = call.attention.visibility.query_real & self._chosen(self._queries, "queries", call.tokens)
        attention, chance = (part.double().mean(1) for part in scores_and_chance(call.attention, rows))
        sizes = attention
        if self._by == "norm":
            attention = attention if tokens is call.key_tokens else torch.zeros_like(candidates).double()
            sizes = at_least_fp32(Connection(call, layer, "").residual).norm(dim=-1).cpu().double()
        if not sizes[candidates].isfinite().all():
            raise InputError(
                f"Layer {layer} has a NaN or infinite {self._by}. If fp16 overflowed, use bf16 or fp32."
            )
        sizes = sizes.where(candidates, torch.nan)
        if self._by == "norm":
            usual, is_sink = sizes.nanquantile(0.5, 1, keepdim=True), torch.zeros_like(candidates)
        else:
            usual, is_sink = _usual_attention(sizes, chance), sizes > sink_bar(None, chance)
        ratios = (sizes / usual).nan_to_num(0, math.inf)
        self._layers[layer] = tokens.in_whole(torch.stack([ratios, attention, is_sink.double()]))

    def above(self, ratio: float | None) -> tuple[list[tuple[Any, ...]], float]:
        """A row of the table for each sink, with its row in the batch first; and the highest ratio of any token."""
        if not self._layers:
            raise InputError("None of the chosen layers ran. Choose others with layers=.")
        tokens, layers, found = self.tokens, list(self._layers), []
        ratios, attention, is_sink = torch.stack(list(self._layers.values()), -1)
        peaks, where = ratios.max(-1)
        passed = (peaks > _RATIO) | is_sink.any(-1) if ratio is None else peaks > ratio
        for row, slot in passed.nonzero().tolist():
            position, index = int(tokens.positions[row, slot]), int(where[row, slot])
            name = None if tokens.patches is None else tokens.patches.name(position)
            name = str(tokens.slot_types[slot]) if tokens.by_type else name
            token = None if tokens.known_ids is None else int(tokens.known_ids[row, slot])
            sizes = float(peaks[row, slot]), float(attention[row, slot, index])
            found.append((row, position, name, token, layers[index], *sizes))
        return found, float(peaks.max())


@checked
def find_sinks(
    model: Any,
    inputs: Any,
    *,
    by: str = "attention",
    ratio: float | None = None,
    among: Positions | None = None,
    queries: Positions | None = None,
    layers: Indices | None = None,
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
) -> FoundSinks:
    """Each input's tokens that stand out in any of the chosen layers, as a selector with a `table` that lists them.

    It finds sinks that share the attention between them, so that none is one by the rule of `Sinks`. Pass it to
    `sink_ablation` as `target=`.

    Args:
        by: `"attention"` compares a token's score, averaged over heads, with what uniform attention would give it under
            the same mask, or with the mean token's if that is more. `"norm"` compares the norm of its state, as it
            enters the block, with the median token's.
        ratio: A sink has more than this many times as much. The default is 5, which no token of a short input can
            reach, so it also takes those whose averaged score passes the rule of `Sinks`.
        among: Look only at these tokens, such as `"image"`, and compare them only with each other.
        queries: The rows whose attention counts, as for `Sinks`. The other arguments are as for `profile`.
    """
    one_of(by, "by", "attention", "norm")
    if ratio is not None and not 1 <= ratio < math.inf:
        raise InputError(
            f"ratio is how many times the usual token's {by} a sink has: at least 1, not {ratio}."
        )
    candidates = None if among is None else Selection.parse(among, "among")
    rows_counted = None if queries is None else Selection.parse(queries, "queries")
    host = open_host(model, every_tower=True)
    sublayers = host.select(host.text_layers if layers is None and host.has_decoder else layers)
    if len({sublayer.stack for sublayer in sublayers}) > 1 or (
        host.has_decoder and sublayers[0].layer not in host.text_layers
    ):
        stacks = dict.fromkeys(s.stack for s in (host.sublayers[:1] if host.has_decoder else host.sublayers))
        choices = " or ".join(str([s.layer for s in host.sublayers if s.stack is stack]) for stack in stacks)
        raise InputError(
            f"find_sinks covers one set of tokens, an encoder's or a tower's. Choose layers= among {choices}."
        )
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    trials, lookups, rows = Trials(host, batcher, forward), set[Lookup](), list[tuple[Any, ...]]()
    inputs_done, following, highest, is_typed = 0, 0, 0.0, False

    @shielded
    def count(batch: Batch, peaks: _Peaks) -> None:
        nonlocal inputs_done, following, highest, is_typed
        is_typed = bool(peaks.tokens.by_type)
        (found, top), size = peaks.above(ratio), peaks.tokens.size
        is_numbered = batch.numbers is not None and len(batch.numbers) == size
        numbers = [batch.number_of(row) if is_numbered else following + row for row in range(size)]
        rows.extend((numbers[row], *rest) for row, *rest in found)
        inputs_done, following, highest = inputs_done + size, numbers[-1] + 1, max(highest, top)

    def add(batch: Batch) -> None:
        peaks = _Peaks(by, candidates, rows_counted, lookups)
        trials.listen(batch, sublayers, peaks.listen)
        count(batch, peaks)

    def result(interrupted: bool) -> FoundSinks | None:
        if not inputs_done:
            return None
        if not interrupted:
            require_matched(lookups)
        table = trials.finish_table(_table(rows, batcher), inputs_done, interrupted)
        if not rows:
            warn(
                f"No token has over {ratio or _RATIO:g} times the usual {by}; the highest has {highest:.3g}. "
                "Lower ratio=."
            )
        places = {n: _selection(own, is_typed) for n, own in table.groupby("input")}
        size = following if interrupted else batcher.roster.size or following
        entries = tuple(map(places.get, range(size)))
        label = f"find_sinks(<{len(rows)} by {by} in {size} inputs {digest(repr(entries))}>)"
        return FoundSinks(label, entries, table=table)

    return over_batches(host, with_progress(batcher, progress), add, result)


def _selection(sinks: pd.DataFrame, is_typed: bool) -> Selection:
    if is_typed:
        return ByType(tuple((str(kind), _selection(own, False)) for kind, own in sinks.groupby("token")))
    return Places("find_sinks", tuple(sorted(sinks["position"].tolist())))


def _table(rows: list[tuple[Any, ...]], batcher: Batcher) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=list(_TYPES)).astype(_TYPES)
    if table["id"].notna().any() and (speller := batcher.roster.tokenizer()) is not None:
        table["token"] = [decoded(speller, [int(token)]) for token in table["id"]]
    return table.sort_values(["input", "ratio"], ascending=[True, False], ignore_index=True)
