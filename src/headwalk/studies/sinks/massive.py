"""The few huge entries of the residual stream that come with a sink. After Sun et al. (arXiv 2402.17762)."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pandas as pd

from headwalk._typing import Indices, checked
from headwalk.captures import Connection
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import open_host, with_progress
from headwalk.errors import InputError
from headwalk.record import AttentionCall
from headwalk.record.token_text import decoded
from headwalk.run.loop import over_batches
from headwalk.signals import shielded
from headwalk.studies.trials import Runner, Trials, require_ran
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
# A layer, a token's id (or with no ids, its position), whether it is first, a coordinate, and the entry's sign.
_Group = tuple[int, int | None, int, int, bool]


@dataclass
class _Total:
    position: int = 2**62
    value: float = 0.0
    ratio: float = 0.0
    occurrences: int = 0


def _entries(
    layer: int, call: AttentionCall, min_size: float, min_ratio: float
) -> list[tuple[_Group, int, float, float]]:
    """Each massive entry's group, position, value and ratio."""
    stream, tokens, found = Connection(call, layer, "").residual, call.tokens, []
    for row, counted in enumerate(tokens.counted):
        states = at_least_fp32(stream[row, counted.to(stream.device)])
        sizes, slots = states.abs(), counted.nonzero()[:, 0] + tokens.past
        median = sizes.median()
        is_massive = (sizes >= min_size) & (sizes >= min_ratio * median) & (sizes > 0)
        places, dims = is_massive.nonzero().cpu().T
        values, positions = states[is_massive], tokens.positions[row, slots[places]].tolist()
        ids = (
            [None] * len(dims) if tokens.known_ids is None else tokens.known_ids[row, slots[places]].tolist()
        )
        columns = ids, positions, dims.tolist(), values.tolist(), (values.abs() / median).tolist()
        found += [
            (
                (layer, token, position if token is None else min(position, 1), dim, value > 0),
                position,
                value,
                ratio,
            )
            for token, position, dim, value, ratio in zip(*columns, strict=True)
        ]
    return found


@checked
def massive_activations(
    model: Any,
    inputs: Any,
    *,
    min_size: float = 100.0,
    min_ratio: float = 1000.0,
    layers: Indices | None = None,
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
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
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    trials, totals, inputs_done = Trials(host, batcher, forward), defaultdict[_Group, _Total](_Total), 0

    @shielded
    def count(entries: list[tuple[_Group, int, float, float]], size: int) -> None:
        nonlocal inputs_done
        for group, position, value, ratio in entries:
            old = totals[group]
            totals[group] = _Total(
                min(old.position, position), old.value + value, old.ratio + ratio, old.occurrences + 1
            )
        inputs_done += size

    def add(batch: Batch) -> None:
        entries, sizes = [], dict.fromkeys((sublayer.layer for sublayer in sublayers), 0)

        def listen(layer: int, call: AttentionCall, edits: tuple[str, ...]) -> None:
            entries.extend(_entries(layer, call, min_size, min_ratio))
            sizes[layer] = sizes.get(layer, 0) + call.tokens.size * (not call.tokens.past)

        trials.listen(batch, sublayers, listen)
        require_ran(sizes, [layer for layer, size in sizes.items() if size])
        count(entries, max(sizes.values()))

    def table(interrupted: bool) -> pd.DataFrame | None:
        if not inputs_done:
            return None
        speller = batcher.roster.tokenizer()
        rows = [
            (
                layer,
                None if speller is None or token is None else decoded(speller, [token]),
                token,
                total.position,
                dim,
                total.value / total.occurrences,
                total.ratio / total.occurrences,
                total.occurrences,
            )
            for (layer, token, _, dim, _), total in totals.items()
        ]
        rows.sort(key=lambda row: (row[0], -abs(row[5])))
        frame = pd.DataFrame(rows, columns=list(_TYPES)).astype(_TYPES)
        return trials.finish_table(frame, inputs_done, interrupted)

    return over_batches(host, with_progress(batcher, progress), add, table)
