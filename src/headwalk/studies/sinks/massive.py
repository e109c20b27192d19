"""The few huge entries of the residual stream that come with a sink. After Sun et al. (arXiv 2402.17762).

Entries that share a layer, a token, a coordinate and a sign make one row of the table, and only each row's sums are
kept.
"""

from collections import defaultdict
from typing import Any, Unpack

import pandas as pd

from headwalk._typing import Indices, checked
from headwalk.captures import Connection
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.errors import InputError
from headwalk.record import AttentionCall
from headwalk.record.token_text import decoded
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions
from headwalk.run.sheet import Sheet
from headwalk.studies.experiment import Experiment, require_ran
from headwalk.studies.sinks.sheet_values import keep_keys, kept_keys
from headwalk.tap import Forward, Sublayer
from headwalk.transport.precision import at_least_fp32

_TYPES = {
    "layer": "int64",
    "token": "object",
    "id": "Int64",
    "position": "int64",
    "dim": "int64",
    "value": "float64",
    "ratio": "float64",
    "occurrences": "int64",
}


@checked
def massive_activations(
    model: Any,
    inputs: Any,
    *,
    min_size: float = 100.0,
    min_ratio: float = 1000.0,
    layers: Indices | None = None,
    **options: Unpack[RunOptions],
) -> pd.DataFrame:
    """One row for each `layer`, `token` and coordinate `dim` at which the stream entering the block was massive.

    A token is counted apart when it comes first. `position` is the earliest at which it was massive, `occurrences` is
    how often, and `value` and `ratio` are means over those. Layer 3's stream is what block 2 put out, so `layer`,
    `position` and `dim` are what `ScaleToken` takes. The table's `attrs` say how many `inputs` it covers, and whether
    it was `interrupted`.

    Args:
        min_size: An entry is massive if its size is at least this,
        min_ratio: and at least this many times the median size in that input's stream. The rest are as for `profile`.
    """
    if not (min_size >= 0 and min_ratio >= 1):
        raise InputError(f"min_size is at least 0 and min_ratio at least 1, not {min_size} and {min_ratio}.")
    host = open_host(model)
    sublayers = host.select(layers)
    if layers is None and len(host.text_layers) < len(sublayers):
        sublayers = host.select(host.text_layers)
    chosen = [sublayer.layer for sublayer in sublayers]
    arguments = {"min_size": min_size, "min_ratio": min_ratio, "layers": None if layers is None else chosen}
    experiment = Experiment("massive_activations", host, inputs, options, arguments)

    def step(batch: Batch, sheet: Sheet) -> None:
        # By layer. forward= may call the model several times, and a decoding step brings no new input.
        lengths: dict[int, list[int]] = defaultdict(list)

        def listen(forward: Forward, sublayer: Sublayer, call: AttentionCall) -> None:
            _add_entries(sheet, sublayer.layer, call, min_size, min_ratio)
            if not call.tokens.past:
                lengths[sublayer.layer] += call.tokens.real.sum(-1).tolist()

        experiment.listen(batch, sublayers, listen, sheet)
        require_ran(chosen, lengths)
        sheet.lengths = max(lengths.values(), key=len)

    def build(totals: Totals) -> pd.DataFrame:
        tokenizer = experiment.batcher.run_inputs.tokenizer()
        rows = []
        for row in kept_keys(totals, "row"):
            layer, token, _, dim, _ = row
            position = totals.minima["position", row]
            count = totals.sums["occurrences", row]
            text = None if tokenizer is None or token is None else decoded(tokenizer, [token])
            value = totals.sums["value", row] / count
            ratio = totals.sums["ratio", row] / count
            rows.append((layer, text, token, position, dim, value, ratio, count))
        table = pd.DataFrame(rows, columns=list(_TYPES)).astype(_TYPES)
        table = table.sort_values("value", key=abs, ascending=False, kind="stable")
        table = table.sort_values("layer", kind="stable", ignore_index=True)
        return experiment.table_with_protocol(table, totals)

    return experiment.result(step, build)


def _add_entries(sheet: Sheet, layer: int, call: AttentionCall, min_size: float, min_ratio: float) -> None:
    stream = Connection(call, layer, "").residual
    tokens = call.tokens
    for number, counted in enumerate(tokens.counted):
        states = at_least_fp32(stream[number, counted.to(stream.device)])
        sizes = states.abs()
        median = sizes.median()
        is_massive = (sizes >= min_size) & (sizes >= min_ratio * median) & (sizes > 0)
        queries, dims = is_massive.nonzero().cpu().T
        slots = counted.nonzero()[queries, 0] + tokens.past
        values = states[is_massive]
        positions = tokens.positions[number, slots].tolist()
        ids = [None] * len(dims) if tokens.known_ids is None else tokens.known_ids[number, slots].tolist()
        columns = ids, positions, dims.tolist(), values.tolist(), (values.abs() / median).tolist()
        for token, position, dim, value, ratio in zip(*columns, strict=True):
            # A first token is counted apart from the rest. Tokens with no ids go by their position.
            place = position if token is None else min(position, 1)
            row = layer, token, place, dim, value > 0
            keep_keys(sheet, "row", [row])
            sheet.sums["occurrences", row] += 1
            sheet.sums["value", row] += value
            sheet.sums["ratio", row] += ratio
            sheet.minima["position", row] = min(position, sheet.minima.get(("position", row), position))
