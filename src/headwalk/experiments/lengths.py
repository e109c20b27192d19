"""The same inputs, cut to several lengths."""

from collections.abc import Iterable
from typing import Any

import xarray as xr
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.errors import InputError, warn
from headwalk.experiments.trials import Runner
from headwalk.inputs.batches import Batcher
from headwalk.inputs.running import open_host
from headwalk.record.selection import whole_numbers
from headwalk.report.kinds import LengthSweep
from headwalk.runs.profiling import profile
from headwalk.runs.watching import Stats
from headwalk.stats import Statistic


def _sequences(batcher: Batcher) -> Iterable[Tensor]:
    for batch in batcher.batches():
        if not isinstance(batch.payload, dict) or "input_ids" not in batch.payload:
            raise InputError("length_sweep cuts sequences of tokens, so it takes strings or token ids.")
        ids, mask = batch.payload["input_ids"], batch.payload.get("attention_mask")
        yield from ids if mask is None else (row[real != 0] for row, real in zip(ids, mask, strict=True))


@checked
def length_sweep(
    model: Any,
    inputs: Any,
    *,
    lengths: Indices,
    stats: Stats = None,
    layers: Indices | None = None,
    tokenizer: Any = None,
    batch_size: int | None = None,
    bos: bool | None = None,
    per_input: bool = False,
    forward: Runner | None = None,
    progress: bool = True,
) -> LengthSweep:
    """`profile` on the first n tokens of each input, for each n in `lengths`.

    An input shorter than the longest is left out everywhere, so that length is all that changes.
    """
    host, cuts = open_host(model), sorted(whole_numbers(lengths, "lengths"))
    if cuts[0] < 1:
        raise InputError(f"A length is at least 1, not {cuts[0]}.")
    if host.context_length is not None and cuts[-1] > host.context_length:
        raise InputError(f"A length of {cuts[-1]} is more than the model's context of {host.context_length}.")
    layers = [site.layer for site in host.select(host.text_layers if layers is None else layers)]
    if not set(layers) <= set(host.text_layers):
        raise InputError(f"length_sweep covers only an encoder-decoder's encoder: layers {host.text_layers}.")
    batcher = Batcher(host, inputs, tokenizer, max_length=cuts[-1], bos=bos)
    sequences = list(_sequences(batcher))
    places = [place for place, ids in enumerate(sequences) if len(ids) == cuts[-1]]
    if not places:
        raise InputError(f"No input has {cuts[-1]} tokens; the longest has {max(map(len, sequences))}.")
    notes = batcher.notes()
    if short := len(sequences) - len(places):
        notes.append(f"{short} inputs have fewer than {cuts[-1]} tokens, and are left out at every length.")
    for note in notes:
        warn(note)
    stats = stats if stats is None or isinstance(stats, Statistic) else list(stats)
    options: dict[str, Any] = {
        "stats": stats,
        "layers": layers,
        "batch_size": batch_size,
        "per_input": per_input,
        "forward": forward,
    }
    parts: list[xr.Dataset] = []
    for cut in cuts:
        data = profile(
            host.model, [sequences[place][:cut] for place in places], progress=progress, **options
        ).data
        interrupted = data.attrs["interrupted"]
        parts += [] if interrupted and parts else [data]
        if interrupted:
            break
    whole = xr.concat(
        [part.drop_vars("input_size", errors="ignore") for part in parts],
        xr.DataArray(cuts[: len(parts)], dims="length"),
        combine_attrs="drop",
    ).transpose("input", ..., missing_dims="ignore")
    protocol = parts[-1].attrs | {
        "bos": batcher.bos_rule,
        "lengths": {
            "min": cuts[0],
            "max": cuts[len(parts) - 1],
            "total": sum(part.attrs["lengths"]["total"] for part in parts),
        },
        "notes": list(dict.fromkeys([*notes, *(note for part in parts for note in part.attrs["notes"])])),
        "interrupted": interrupted,
    }
    return LengthSweep(whole.assign_attrs(protocol))
