"""The same inputs, cut to several lengths."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import torch
import xarray as xr
from jaxtyping import Bool
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.api.watch import Probe, Stats, reusable
from headwalk.data.batches import Batch, Batcher, size_at
from headwalk.data.running import open_host
from headwalk.data.tensor_batches import Fields, can_be_split, real_slots
from headwalk.errors import InputError, warn
from headwalk.hosts import Host
from headwalk.hosts.image_layout import placeholder_ids
from headwalk.record import whole_numbers
from headwalk.results.arrays import aligned
from headwalk.run.accumulator import Totals
from headwalk.run.loop import Loop, RunOptions, batcher_for
from headwalk.run.sheet import Sheet
from headwalk.studies.comparisons.results import LengthSweep

# Without a batch_size, inputs are swept this many tokens at a time, at every length.
_CHUNK_TOKENS = 2**14
_CHUNK_BYTES = 2**27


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


def _joined(parts: dict[int, xr.Dataset], notes: list[str]) -> LengthSweep:
    whole = xr.concat(
        aligned([part.drop_vars("input_size", errors="ignore") for part in parts.values()]),
        xr.DataArray(list(parts), dims="length"),
        combine_attrs="drop",
    ).transpose("input", ..., missing_dims="ignore")
    protocols = [part.attrs for part in parts.values()]
    total = sum(each["lengths"]["total"] for each in protocols)
    lengths = {"min": min(parts), "max": max(parts), "total": total}
    notes = list(dict.fromkeys([*notes, *(note for each in protocols for note in each["notes"])]))
    return LengthSweep(whole.assign_attrs(protocols[-1], lengths=lengths, notes=notes))


class _Sweep(Loop):
    """Its batches are chunks of the inputs. Each length is a condition of a chunk, with its own probe and totals."""

    def __init__(self, host: Host, inputs: Any, probes: dict[int, Probe], options: RunOptions) -> None:
        # One at a time, so that a short input can be left out with its images.
        size = 1 if options["batch_size"] is None else min(options["batch_size"], 1)
        batcher = Batcher(host, inputs, options["tokenizer"], size, max(probes), options["bos"])
        super().__init__("length_sweep", host, batcher, options)
        self._probes = probes
        self._options = options
        self._shortest = min(probes)
        self._length = max(probes)
        self._placeholders = torch.tensor(placeholder_ids(host.module), dtype=torch.long, device="cpu")
        # How many inputs were left out, and the most tokens that any had.
        self._too_short = 0
        self._longest = 0

    def identity(self) -> dict[str, Any]:
        return {"lengths": list(self._probes)} | next(iter(self._probes.values()))._identity()

    def _parts(self) -> Iterator[tuple[list[int], Fields]]:
        """Of the inputs that are long enough: their numbers, with one's ids or a batch that also holds images."""
        for batch in self.batcher.batches():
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
            self._too_short += int((~kept).sum())
            self._longest = max(self._longest, int(real.sum(-1).max()))
            numbers = batch.numbers[kept].tolist()
            types = fields.get("token_type_ids")
            is_pair = isinstance(types, Tensor) and types.any()
            is_encoders_text = self.host.has_decoder and "pixel_values" not in fields
            if is_encoders_text or (can_be_split(fields) and not is_pair):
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

    def batches(self) -> Iterator[Batch]:
        """Each holds a list of parts, from which every length makes batches of its own."""
        numbers: list[int] = []
        parts: list[Fields] = []
        size = made = 0

        def chunk() -> Batch:
            return Batch(parts, torch.tensor(numbers, device="cpu"), run_inputs=self.batcher.run_inputs)

        try:
            for own, part in self._parts():
                numbers += own
                parts.append(part)
                size += sum(getattr(v, "nbytes", 0) for v in part.values())
                asked = size_at(self.sizes, made)
                if len(numbers) >= (asked or _CHUNK_TOKENS / self._length) or size >= _CHUNK_BYTES:
                    yield chunk()
                    made += 1
                    numbers, parts = [], []
                    size = 0
        except Exception:
            # What was read before a stream broke still counts.
            if parts:
                yield chunk()
            raise
        if parts:
            yield chunk()
        if self._longest < self._length:
            raise InputError(f"No input has {self._length} tokens; the longest has {self._longest}.")

    def resume(self, totals: Totals) -> None:
        for cut, probe in self._probes.items():
            probe._follow(totals.parts.get(str(cut), Totals()))

    def step(self, chunk: Batch, sheet: Sheet) -> None:
        for cut in self._probes:
            sheet.add_part(str(cut), partial(self._at_length, chunk, cut))

    def _at_length(self, chunk: Batch, cut: int) -> Totals:
        assert chunk.numbers is not None
        options = self._options | {"tokenizer": None, "max_length": cut, "bos": None}
        totals = Totals()
        with self._probes[cut] as probe:
            for batch in batcher_for(self.host, chunk.payload, options).batches():
                numbered = replace(batch, numbers=chunk.numbers[batch.numbers], run_inputs=chunk.run_inputs)
                totals += probe._measure(numbered, self.forward)
        return totals

    def build(self, totals: Totals) -> LengthSweep:
        # Length must be all that changes, so after a stop only lengths that ran on the same inputs are kept.
        parts = self.totals(whole_batches=True).parts or totals.parts
        most = max(part.lengths.total() for part in parts.values())
        notes = self.batcher.notes()
        if self._too_short:
            notes.append(
                f"{self._too_short} inputs have fewer than {self._length} tokens, and are left out at "
                "every length."
            )
        for note in notes:
            warn(note)
        known = {**self.batcher.protocol(), "max_length": None, "interrupted": self.interrupted}
        reports = {
            int(cut): self._probes[int(cut)]._report_of(part, known).data
            for cut, part in parts.items()
            if part.lengths.total() == most
        }
        return _joined(reports, notes)


@checked
def length_sweep(
    model: Any,
    inputs: Any,
    *,
    lengths: Indices,
    stats: Stats = None,
    layers: Indices | None = None,
    per_input: bool = False,
    **options: Unpack[RunOptions],
) -> LengthSweep:
    """`profile` on the first n tokens of each input, for each n in `lengths`.

    An input shorter than the longest is left out everywhere, so that length is all that changes. An image among
    the text stays whole, so every length must reach past it. The other arguments are as for `profile`.
    """
    if options["max_length"] is not None:
        raise InputError("length_sweep cuts each input to each of lengths=, so leave out max_length.")
    host = open_host(model, every_tower=True)
    cuts = sorted(whole_numbers(lengths, "lengths"))
    if cuts[0] < 1:
        raise InputError(f"A length is at least 1, not {cuts[0]}.")
    if host.context_length is not None and cuts[-1] > host.context_length:
        raise InputError(f"A length of {cuts[-1]} is more than the model's context of {host.context_length}.")
    layers = [sublayer.layer for sublayer in host.select(host.text_layers if layers is None else layers)]
    if not set(layers) <= set(host.text_layers):
        raise InputError(f"length_sweep covers only an encoder-decoder's encoder: layers {host.text_layers}.")
    stats = reusable(stats)
    probes = {cut: Probe(host, stats, layers, per_input, "auto", suggests_max_rows=False) for cut in cuts}
    sweep = _Sweep(host, inputs, probes, options)
    return sweep.result(sweep.step, sweep.build)
