"""The same inputs, cut to several lengths."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import xarray as xr
from torch import Tensor
from tqdm.auto import tqdm

from headwalk._typing import Indices, checked
from headwalk.errors import InputError, warn
from headwalk.experiments.trials import Runner
from headwalk.inputs.batches import Batch, Batcher
from headwalk.inputs.ready import real_slots
from headwalk.inputs.running import open_host
from headwalk.record import whole_numbers
from headwalk.report.kinds import LengthSweep
from headwalk.report.result import aligned
from headwalk.runs.loop import over_batches
from headwalk.runs.progress import Progress
from headwalk.runs.shard import Shard
from headwalk.runs.watching import Probe, Stats
from headwalk.stats import Statistic

# A stream is swept this many tokens at a time, at every length, so that it is never held whole.
_CHUNK_TOKENS = 2**16


class _LongEnough:
    """The inputs that have `length` tokens, by their own numbers, and a count of the rest."""

    def __init__(self, batcher: Batcher, length: int) -> None:
        self._batcher, self._length = batcher, length
        self.short = self.longest = 0

    def _sequences(self) -> Iterator[tuple[int, Tensor]]:
        for batch in self._batcher.batches():
            if (
                not isinstance(batch.payload, dict)
                or "input_ids" not in batch.payload
                or batch.numbers is None
            ):
                raise InputError("length_sweep cuts sequences of tokens, so it takes strings or token ids.")
            ids = batch.payload["input_ids"].cpu()
            real = real_slots(ids, batch.payload.get("attention_mask"))
            for number, row, kept in zip(batch.numbers.tolist(), ids, real, strict=True):
                yield number, row[kept]

    def chunks(self) -> Iterator[dict[int, Tensor]]:
        chunk: dict[int, Tensor] = {}
        try:
            for number, ids in self._sequences():
                self.short, self.longest = self.short + (len(ids) < self._length), max(self.longest, len(ids))
                if len(ids) == self._length:
                    chunk[number] = ids
                if not self._batcher.is_in_memory and len(chunk) * self._length >= _CHUNK_TOKENS:
                    yield chunk
                    chunk = {}
        except Exception:
            # What was read before a stream broke still counts.
            yield from [chunk] * bool(chunk)
            raise
        yield from [chunk] * bool(chunk)
        if self.longest < self._length:
            raise InputError(f"No input has {self._length} tokens; the longest has {self.longest}.")


def _joined(parts: dict[int, xr.Dataset], notes: list[str]) -> LengthSweep:
    whole = xr.concat(
        aligned([part.drop_vars("input_size", errors="ignore") for part in parts.values()]),
        xr.DataArray(list(parts), dims="length"),
        combine_attrs="drop",
    ).transpose("input", ..., missing_dims="ignore")
    protocols = [part.attrs for part in parts.values()]
    lengths = {
        "min": min(parts),
        "max": max(parts),
        "total": sum(each["lengths"]["total"] for each in protocols),
    }
    notes = list(dict.fromkeys([*notes, *(note for each in protocols for note in each["notes"])]))
    return LengthSweep(whole.assign_attrs(protocols[-1] | {"lengths": lengths, "notes": notes}))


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
    layers = [sublayer.layer for sublayer in host.select(host.text_layers if layers is None else layers)]
    if not set(layers) <= set(host.text_layers):
        raise InputError(f"length_sweep covers only an encoder-decoder's encoder: layers {host.text_layers}.")
    batcher = Batcher(host, inputs, tokenizer, batch_size, cuts[-1], bos)
    sequences = _LongEnough(batcher, cuts[-1])
    stats = stats if stats is None or isinstance(stats, Statistic) else list(stats)
    shards = {cut: Shard(Probe(host, stats, layers, per_input, "auto"), forward) for cut in cuts}
    for shard in shards.values():
        shard.probe._meter.suggests_max_rows = False
    # The lengths that have been run on the same inputs.
    finished: dict[int, Progress] = {}

    def cut_batches() -> Iterator[tuple[int, Batch]]:
        nonlocal finished
        with tqdm(desc="headwalk", unit="input", disable=not progress) as bar:
            for number, chunk in enumerate(sequences.chunks()):
                bar.total = len(chunk) * len(cuts) if batcher.is_in_memory else None
                for cut in cuts:
                    numbers, rows = (
                        torch.tensor(list(chunk), device="cpu"),
                        [ids[:cut] for ids in chunk.values()],
                    )
                    for batch in Batcher(
                        host, rows, None, batch_size, opaque_allowed=forward is not None
                    ).batches():
                        yield cut, replace(batch, numbers=numbers[batch.numbers], roster=batcher.roster)
                        bar.update(batch.size)
                    if number == 0 or cut == cuts[-1]:
                        finished = {done: shards[done].progress for done in cuts if done <= cut}

    def add(item: tuple[int, Batch]) -> None:
        with shards[item[0]].probe:
            shards[item[0]].add(item[1])

    def result(interrupted: bool) -> LengthSweep | None:
        kept = finished or {cuts[0]: shards[cuts[0]].progress}
        if interrupted and not kept[cuts[0]].totals.tallies:
            return None
        notes = batcher.notes()
        if sequences.short:
            notes.append(
                f"{sequences.short} inputs have fewer than {cuts[-1]} tokens, and are left out at every length."
            )
        for note in notes:
            warn(note)
        known = {**batcher.protocol(), "max_length": None, "interrupted": interrupted}
        return _joined(
            {cut: shards[cut].report(known, progress=part).data for cut, part in kept.items()}, notes
        )

    return over_batches(host, cut_batches(), add, result)
