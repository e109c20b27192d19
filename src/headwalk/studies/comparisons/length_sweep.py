"""The same inputs, cut to several lengths."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import xarray as xr
from jaxtyping import Bool
from torch import Tensor
from tqdm.auto import tqdm

from headwalk._typing import Indices, checked
from headwalk.api.watch import Probe, Stats, reusable
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import open_host
from headwalk.data.tensor_batches import Fields, can_be_split, real_slots
from headwalk.errors import InputError, warn
from headwalk.hosts import Host
from headwalk.hosts.image_layout import placeholder_ids
from headwalk.record import whole_numbers
from headwalk.results.kinds import LengthSweep
from headwalk.results.result import aligned
from headwalk.run.loop import over_batches
from headwalk.run.share import Shard
from headwalk.run.state import Progress
from headwalk.studies.trials import Runner

# A stream is swept this many tokens at a time, at every length, so that it is never held whole.
_CHUNK_TOKENS = 2**16
_CHUNK_BYTES = 2**27
# Some inputs' numbers, with one input's ids or with a batch that also holds images.
_Part = tuple[list[int], Fields]


def _rows_of(fields: Fields, kept: Bool[Tensor, "batch"], placeholders: Bool[Tensor, "batch slot"]) -> Fields:
    if kept.all():
        return fields
    tensors = {name: v for name, v in fields.items() if isinstance(v, Tensor) and v.ndim}
    if any(len(v) != len(kept) for v in tensors.values()) or len(placeholders.sum(-1).unique()) > 1:
        raise InputError(
            "Some rows of a batch are too short for the sweep, and it is not clear which images are theirs. Pass a "
            "batch for each input."
        )
    return fields | {name: v[kept.to(v.device)] for name, v in tensors.items()}


class _LongEnough:
    """The inputs that have `length` tokens, by their own numbers, and a count of the rest."""

    def __init__(self, host: Host, batcher: Batcher, cuts: list[int]) -> None:
        self._host, self._batcher, self._shortest, self._length = host, batcher, cuts[0], cuts[-1]
        self._placeholders = torch.tensor(placeholder_ids(host.module), dtype=torch.long, device="cpu")
        self.short = self.longest = 0

    def _parts(self) -> Iterator[_Part]:
        for batch in self._batcher.batches():
            fields = batch.payload if isinstance(batch.payload, dict) else {}
            if "pixel_values" in fields and "input_ids" not in fields:
                raise InputError(
                    "length_sweep keeps the first n tokens of a text, but an image's patches are a grid that the model "
                    "takes whole. If it takes other sizes, profile the images at each."
                )
            if "input_ids" not in fields or batch.numbers is None:
                raise InputError("length_sweep cuts sequences of tokens, so it takes strings or token ids.")
            ids = fields["input_ids"].cpu()
            real = real_slots(ids, fields.get("attention_mask"))
            kept = real.sum(-1) == self._length
            self.short += int((~kept).sum())
            self.longest = max(self.longest, int(real.sum(-1).max()))
            numbers = batch.numbers[kept].tolist()
            is_pair = isinstance(types := fields.get("token_type_ids"), Tensor) and bool(types.any())
            if (can_be_split(fields) and not is_pair) or (
                self._host.has_decoder and "pixel_values" not in fields
            ):
                for number, row, own in zip(numbers, ids[kept], real[kept], strict=True):
                    # With a mask, so that a cut which ends in EOS tokens is not taken for padded.
                    yield [number], {"input_ids": row[own], "attention_mask": torch.ones_like(row[own])}
            elif numbers:
                placeholders = torch.isin(ids, self._placeholders) & real
                self._require_whole_images(placeholders[kept], numbers)
                yield numbers, _rows_of(fields, kept, placeholders)

    def _require_whole_images(self, placeholders: Bool[Tensor, "batch slot"], numbers: list[int]) -> None:
        is_cut = placeholders[:, self._shortest - 1 :].any(-1)
        if is_cut.any() or (len(self._placeholders) and not placeholders.any()):
            raise InputError(
                f"The image of input {numbers[int(is_cut.byte().argmax())]} does not end within its first "
                f"{self._shortest - 1} tokens, and the model takes an image whole. Choose lengths that all reach the "
                "text after it."
            )

    def chunks(self) -> Iterator[list[_Part]]:
        chunk, size = list[_Part](), 0
        try:
            for numbers, part in self._parts():
                chunk.append((numbers, part))
                size += sum(getattr(v, "nbytes", 0) for v in part.values())
                is_long = not self._batcher.is_in_memory and len(chunk) * self._length >= _CHUNK_TOKENS
                if is_long or size >= _CHUNK_BYTES:
                    yield chunk
                    chunk, size = [], 0
        except Exception:
            # What was read before a stream broke still counts.
            if chunk:
                yield chunk
            raise
        if chunk:
            yield chunk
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

    An input shorter than the longest is left out everywhere, so that length is all that changes. An image among
    the text stays whole, so every length must reach past it.
    """
    host, cuts = open_host(model, every_tower=True), sorted(whole_numbers(lengths, "lengths"))
    if cuts[0] < 1:
        raise InputError(f"A length is at least 1, not {cuts[0]}.")
    if host.context_length is not None and cuts[-1] > host.context_length:
        raise InputError(f"A length of {cuts[-1]} is more than the model's context of {host.context_length}.")
    layers = [sublayer.layer for sublayer in host.select(host.text_layers if layers is None else layers)]
    if not set(layers) <= set(host.text_layers):
        raise InputError(f"length_sweep covers only an encoder-decoder's encoder: layers {host.text_layers}.")
    # One at a time, so that a short input can be left out with its images.
    batcher = Batcher(host, inputs, tokenizer, 1 if batch_size is None else min(batch_size, 1), cuts[-1], bos)
    sequences = _LongEnough(host, batcher, cuts)
    stats = reusable(stats)
    shards = {cut: Shard(Probe(host, stats, layers, per_input, "auto"), forward) for cut in cuts}
    for shard in shards.values():
        shard.probe._meter.suggests_max_rows = False
    # The lengths that have been run on the same inputs.
    finished: dict[int, Progress] = {}

    def cut_batches() -> Iterator[tuple[int, Batch]]:
        nonlocal finished
        with tqdm(desc="headwalk", unit="input", disable=not progress) as bar:
            for number, chunk in enumerate(sequences.chunks()):
                numbers = torch.tensor([n for own, _ in chunk for n in own], device="cpu")
                bar.total = bar.n + len(numbers) * len(cuts) if batcher.is_in_memory else None
                for cut in cuts:
                    for batch in Batcher(
                        host,
                        [part for _, part in chunk],
                        None,
                        batch_size,
                        cut,
                        opaque_allowed=forward is not None,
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
