"""Each input's set of sinks, such as a ViT's high-norm patches. After Darcet et al. (arXiv 2309.16588).

Sinks that share the attention between them may each fall short of the usual rule. So here a token is compared with
the usual token of its own input, in each layer, and is taken if it stands out in any of them.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Unpack

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk._typing import Indices, Positions, checked, one_of
from headwalk.captures import Connection
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.engine.sinks import chance_scores, key_scores, sink_bar
from headwalk.errors import InputError, warn
from headwalk.hosts import Host
from headwalk.record import AttentionCall, Tokens
from headwalk.record.facts import Fact
from headwalk.record.fingerprints import digest
from headwalk.record.inputs import RunInputs
from headwalk.record.token_text import decoded
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions
from headwalk.run.sheet import Sheet
from headwalk.select import ByType, Each, Places, Selection, Slots, require_matched
from headwalk.studies.experiment import Experiment, require_first_visit
from headwalk.studies.sinks.sheet_values import choose, name_codes, names_by_code, of_chosen
from headwalk.tap import Forward, Sublayer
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
_HAS_NODE_TYPES = Fact("heterogeneous graphs")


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


class _Standing(NamedTuple):
    """How each token stands out in one layer."""

    tokens: Tokens
    ratio: Float[Tensor, "batch slot"]
    attention: Float[Tensor, "batch slot"]
    # By the rule of `Sinks`, for the mean over heads.
    is_sink: Bool[Tensor, "batch slot"]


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
    **options: Unpack[RunOptions],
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
    sublayers = _layers_of_one_stack(host, layers)
    chosen = None if layers is None else [sublayer.layer for sublayer in sublayers]
    arguments = {"by": by, "ratio": ratio, "among": candidates, "queries": rows_counted, "layers": chosen}
    experiment = Experiment("find_sinks", host, inputs, options, arguments)

    def step(batch: Batch, sheet: Sheet) -> None:
        by_layer: dict[int, _Standing] = {}

        def listen(forward: Forward, sublayer: Sublayer, call: AttentionCall) -> None:
            require_first_visit(call, sublayer.layer in by_layer)
            tokens = call.tokens if by == "norm" else call.key_tokens
            earlier = next(iter(by_layer.values()), None)
            if earlier is not None and not torch.equal((tokens.whole or tokens).real, earlier.tokens.real):
                raise InputError("The layers differ in their tokens. Choose like ones with layers=.")
            compared = _chosen(sheet, candidates, "among", tokens)
            rows = _chosen(sheet, rows_counted, "queries", call.tokens)
            by_layer[sublayer.layer] = _standing(by, sublayer.layer, call, tokens, compared, rows)

        experiment.listen(batch, sublayers, listen, sheet)
        if not by_layer:
            raise InputError("None of the chosen layers ran. Choose others with layers=.")
        _keep_sinks(sheet, by_layer, ratio)

    def build(totals: Totals) -> FoundSinks:
        if not experiment.interrupted:
            require_matched(totals.facts)
        run_inputs = experiment.batcher.run_inputs
        table = experiment.table_with_protocol(_table(totals, run_inputs), totals)
        if table.empty:
            warn(
                f"No token has over {ratio or _RATIO:g} times the usual {by}; the highest has "
                f"{totals['highest ratio'].max():.3g}. Lower ratio=."
            )
        is_typed = _HAS_NODE_TYPES in totals.facts
        by_input = {number: _selection(own, is_typed) for number, own in table.groupby("input")}
        size = int(totals.numbers[-1]) + 1
        if not experiment.interrupted and run_inputs.size:
            size = run_inputs.size
        entries = tuple(map(by_input.get, range(size)))
        label = f"find_sinks(<{len(table)} by {by} in {size} inputs {digest(repr(entries))}>)"
        return FoundSinks(label, entries, table=table)

    return experiment.result(step, build)


def _layers_of_one_stack(host: Host, layers: Indices | None) -> list[Sublayer]:
    sublayers = host.select(host.text_layers if layers is None and host.has_decoder else layers)
    is_in_decoder = host.has_decoder and sublayers[0].layer not in host.text_layers
    if is_in_decoder or len({sublayer.stack for sublayer in sublayers}) > 1:
        stacks = dict.fromkeys(s.stack for s in (host.sublayers[:1] if host.has_decoder else host.sublayers))
        choices = " or ".join(str([s.layer for s in host.sublayers if s.stack is stack]) for stack in stacks)
        raise InputError(
            f"find_sinks covers one set of tokens, an encoder's or a tower's. Choose layers= among {choices}."
        )
    return sublayers


def _chosen(sheet: Sheet, selection: Selection | None, name: str, tokens: Tokens) -> Slots:
    if selection is None:
        return tokens.real
    return choose(sheet, selection, tokens, needed_as=f"{name}={selection}")


def _standing(
    by: str,
    layer: int,
    call: AttentionCall,
    tokens: Tokens,
    compared: Slots,
    rows: Bool[Tensor, "batch query"],
) -> _Standing:
    """`tokens` are those that have a norm, or that get attention. Only the `compared` among them have a ratio."""
    rows = rows & call.attention.visibility.query_real
    # A relation between two types of node gives no attention to the nodes whose states it updates.
    attention = torch.zeros_like(compared).double()
    if tokens is call.key_tokens:
        attention = key_scores(call.attention, rows).double().mean(1)
    sizes = attention
    if by == "norm":
        sizes = at_least_fp32(Connection(call, layer, "").residual).norm(dim=-1).cpu().double()
    if not sizes[compared].isfinite().all():
        raise InputError(f"Layer {layer} has a NaN or infinite {by}. If fp16 overflowed, use bf16 or fp32.")
    sizes = sizes.where(compared, torch.nan)
    if by == "norm":
        usual = sizes.nanquantile(0.5, 1, keepdim=True)
        is_sink = torch.zeros_like(compared)
    else:
        chance = chance_scores(call.attention, rows).double().mean(1)
        usual = _usual_attention(sizes, chance)
        is_sink = sizes > sink_bar(None, chance)
    ratio = (sizes / usual).nan_to_num(0, math.inf)
    return _Standing(tokens.whole or tokens, *map(tokens.in_whole, (ratio, attention, is_sink)))


def _usual_attention(
    scores: Float[Tensor, "batch slot"], chance: Float[Tensor, "batch slot"]
) -> Float[Tensor, "batch slot"]:
    """Each token's part of the candidates' attention, if it were uniform. The others' scores are NaN.

    It is never less than the mean. So few rows see a late token that its own would make it stand out.
    """
    mean_chance = chance.where(~scores.isnan(), torch.nan).nanmean(1, keepdim=True)
    return scores.nanmean(1, keepdim=True) * (chance / mean_chance).clamp(min=1)


def _keep_sinks(sheet: Sheet, by_layer: dict[int, _Standing], least: float | None) -> None:
    """Keep each of the table's columns, with an entry for each of an input's sinks."""
    standings = list(by_layer.values())
    tokens = standings[-1].tokens
    ratios, peak = torch.stack([own.ratio for own in standings], -1).max(-1)
    attention = torch.stack([own.attention for own in standings], -1).gather(-1, peak[..., None])[..., 0]
    if least is None:
        is_sink = (ratios > _RATIO) | torch.stack([own.is_sink for own in standings]).any(0)
    else:
        is_sink = ratios > least

    names = torch.full_like(tokens.positions, -1)
    if tokens.by_type:
        sheet.facts.add(_HAS_NODE_TYPES)
        names = name_codes(sheet, tokens.slot_types.tolist())[None]
    elif tokens.patches is not None:
        names[is_sink] = name_codes(sheet, list(map(tokens.patches.name, tokens.positions[is_sink].tolist())))
    columns = {
        "position": tokens.positions,
        "token": names,
        "id": torch.full_like(tokens.positions, -1) if tokens.known_ids is None else tokens.known_ids,
        "layer": torch.tensor(list(by_layer), device="cpu")[peak],
        "ratio": ratios,
        "attention": attention,
    }
    for name, values in columns.items():
        sheet[name] = of_chosen(values, is_sink)
    sheet["highest ratio"] = ratios.amax(1)


def _table(totals: Totals, run_inputs: RunInputs) -> pd.DataFrame:
    is_sink = totals["position"] >= 0
    columns = {"input": totals.numbers[is_sink.nonzero()[:, 0]].tolist()}
    columns |= {name: totals[name][is_sink].tolist() for name in _TYPES if name != "input"}
    columns["token"] = list(map(names_by_code(totals).get, columns["token"]))
    columns["id"] = [None if token < 0 else token for token in columns["id"]]
    table = pd.DataFrame(columns).astype(_TYPES)
    if table["id"].notna().any() and (tokenizer := run_inputs.tokenizer()) is not None:
        table["token"] = [decoded(tokenizer, [int(token)]) for token in table["id"]]
    return table.sort_values(["input", "ratio"], ascending=[True, False], ignore_index=True)


def _selection(sinks: pd.DataFrame, is_typed: bool) -> Selection:
    if is_typed:
        return ByType(tuple((str(kind), _selection(own, False)) for kind, own in sinks.groupby("token")))
    return Places("find_sinks", tuple(sorted(sinks["position"].tolist())))
