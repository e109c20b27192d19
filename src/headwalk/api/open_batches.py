"""Each batch's sums as its tokens come, and the totals that they become once no more can.

A batch is open for as long as its cache lives, since a decoding step may still add to its inputs. When the cache is
freed, `totals_of` turns the sums into each input's values, and those join the run's `Totals`. A report that is asked
for meanwhile finishes the open batches as they stand, and leaves them open.
"""

import operator
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import reduce
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from headwalk.api.beams import BeamSums
from headwalk.api.examples import new_examples
from headwalk.api.layer_sums import BatchSums, LayerSums, Options
from headwalk.errors import InputError
from headwalk.record import upload
from headwalk.record.facts import INPUT_DIGEST, SAMPLED_EDGES, SAMPLED_ROWS, SHARED_PROMPTS, Fact
from headwalk.record.fingerprints import digest
from headwalk.results.arrays import RESERVED
from headwalk.results.examples import Examples
from headwalk.run.accumulator import SIZES, Rows, Totals
from headwalk.run.columns import Column, Columns, maxima
from headwalk.stats import Statistic
from headwalk.stats.earlier_keys import KeyTable
from headwalk.stats.sums import along_inputs
from headwalk.tap.decoding import History
from headwalk.tap.verdicts import read_together
from headwalk.transport.tally import SAMPLING_VARIANCE, Tally

_ELEMENTS_AT_ONCE = 2**20
# With fewer different values than this, two inputs could have the same ones by chance.
_TELLING_VALUES = 16
_REMEMBERED_INPUTS = 2**16


class OpenBatches:
    """The batches whose cache still lives, and the totals of those that have ended."""

    def __init__(self, options: Options, earlier_examples: Examples | None = None) -> None:
        self._options = options
        # Under `attach`, several threads may run the model at once.
        self.lock = threading.RLock()
        self._totals = Totals()
        # A dead reference stays here until `close` finds it.
        self._open: dict[weakref.ref[History], BatchSums] = {}
        # By layer, as `Measurement.earlier_keys`. These are large, so they go as soon as their cache does.
        self.earlier_keys: WeakKeyDictionary[History, dict[int, dict[str, KeyTable]]] = WeakKeyDictionary()
        # Beam searches under way. None of their rows counts until it has been returned.
        self._searches: WeakKeyDictionary[History, BeamSums] = WeakKeyDictionary()
        # By stack and hash: how often a recent input has been sampled.
        self._sampled: OrderedDict[Hashable, int] = OrderedDict()
        # The best of what has been taken away. A later batch needs the text only of what beats them.
        self._taken_examples = earlier_examples
        keys = [key for stat in options.stats for key in stat._known_keys]
        self._keys_may_clash = len(set(keys)) < len(keys) or not all(s._known_keys for s in options.stats)

    def of(self, history: History) -> BatchSums | None:
        search = self._searches.get(history)
        return self._open.get(weakref.ref(history)) if search is None else search.running

    def begin_search(self, prompt: BatchSums, history: History) -> BeamSums:
        search = self._searches[history] = BeamSums(prompt)
        return search

    def going_on(self, history: History, past: int, rows: Int[Tensor, "batch"] | None) -> BatchSums | None:
        """The batch that a call after `past` slots adds to, with these of its rows. Any others end here."""
        with self.lock:
            if (batch := self.of(history)) is None or (batch.slots == past and rows is None):
                return batch
            if batch.slots != past or rows is None:
                rows = torch.zeros(0, dtype=torch.long, device="cpu")
            for tables in self.earlier_keys.get(history, {}).values():
                tables.update({name: table.of_rows(rows) for name, table in tables.items()})
            if history in self._searches and len(rows):
                self._searches[history].running = batch.of_rows(rows)
                return self.of(history)
            ended = [row for row in range(len(batch.numbers)) if row not in rows]
            if ended:
                self._totals = self._with(self._totals, batch.of_rows(torch.tensor(ended, device="cpu")))
            if len(rows):
                self._open[weakref.ref(history)] = batch.of_rows(rows)
            else:
                self._open.pop(weakref.ref(history), None)
                self.earlier_keys.pop(history, None)
            return self.of(history)

    def add(self, call: BatchSums, stack: nn.Module, history: History | None) -> None:
        """Enter a finished call. `history` is that of its cache, if decoding may continue it."""
        earlier = None if history is None else self.of(history)
        batch = call if earlier is None else earlier.then(call)
        if history is not None and history in self._searches:
            self._searches[history].running = batch
            return
        is_sampled = SAMPLED_ROWS in batch.facts or SAMPLED_EDGES in batch.facts
        if is_sampled and batch.repeats is None and batch.hashes is not None:
            batch = replace(batch, repeats=[self._repeats((stack, own)) for own in batch.hashes.tolist()])
        if history is None:
            self._totals = self._with(self._totals, batch)
            return
        if self._keys_may_clash:
            # That should fail now, and not at the report.
            totals_of(batch, self._options, None)
            self._keys_may_clash = False
        self._open[weakref.ref(history)] = batch

    def _repeats(self, content: Hashable) -> int:
        """Inputs with the same tokens draw the same sample, so their errors add up rather than average out."""
        earlier = self._sampled.pop(content, 0)
        self._sampled[content] = earlier + 1
        if len(self._sampled) > _REMEMBERED_INPUTS:
            self._sampled.popitem(last=False)
        return earlier

    def close(self, finished_only: bool = False) -> None:
        """Add the open batches to the totals: all of them, or those whose cache is gone."""
        with self.lock:
            for history, batch in list(self._open.items()):
                if history() is None or not finished_only:
                    still_open = {other: own for other, own in self._open.items() if other is not history}
                    # One assignment, so that Ctrl-C leaves the batch in exactly one of the two.
                    self._totals, self._open = self._with(self._totals, batch), still_open
            if not finished_only:
                self.earlier_keys.clear()

    def totals(self) -> Totals:
        """With the open batches as they stand."""
        with self.lock:
            return reduce(self._with, self._open.values(), self._totals)

    def take(self) -> Totals:
        """Close every batch, and start the totals afresh."""
        self.close()
        totals = self._totals
        self._totals = Totals()
        if self._taken_examples is None:
            self._taken_examples = totals.examples
        elif totals.examples is not None:
            self._taken_examples += totals.examples
        return totals

    def _with(self, totals: Totals, batch: BatchSums) -> Totals:
        if batch.siblings == 1:
            return totals + totals_of(batch, self._options, totals.examples or self._taken_examples)
        for rows in torch.arange(len(batch.numbers), device="cpu").split(batch.siblings):
            totals = self._with_one_prompt(totals, [batch.of_rows(rows)])
        return totals

    def add_sequences(self, sequences: list[BatchSums]) -> None:
        """Enter those that `generate` has returned for one prompt."""
        self._totals = self._with_one_prompt(self._totals, sequences)

    def _with_one_prompt(self, totals: Totals, sequences: list[BatchSums]) -> Totals:
        """They share the prompt's rows, so to count each towards an interval would make it too narrow."""
        to_beat = totals.examples or self._taken_examples
        own = reduce(operator.add, (totals_of(batch, self._options, to_beat) for batch in sequences))
        tallies = {layer: tally.as_one() for layer, tally in own.tallies.items()}
        are_several = sum(len(batch.numbers) for batch in sequences) > 1
        return totals + replace(
            own, tallies=tallies, facts=own.facts | {SHARED_PROMPTS} if are_several else own.facts
        )


def totals_of(batch: BatchSums, options: Options, to_beat: Examples | None) -> Totals:
    """A batch's own contribution. Of its examples, only those that rank among `to_beat` are kept."""
    columns, values = _values(batch, options)
    for own in set(columns.values()):
        _check_keys([column.key for column in own])
    # All the layers side by side and on the CPU, so that a single tally takes them.
    sizes = [own.shape[1] for own in values]
    table = torch.empty(0, 0, device="cpu")
    if values:
        table = torch.cat(read_together([own.T for own in values])).view(sum(sizes), len(values[0])).T
    tallies = dict(zip(columns, Tally.of(table, maxima(*columns.values())).split(sizes), strict=True))
    tables = dict(zip(columns, table.split(sizes, 1), strict=True))

    rows: dict[int | str, tuple[Rows, ...]] = {}
    if options.per_input:
        rows = {layer: (Rows(batch.numbers, own),) for layer, own in tables.items()}
        if batch.holds_inputs:
            rows[SIZES] = (Rows(batch.numbers, batch.lengths[:, None]),)
    examples = None
    if options.examples:
        examples = new_examples(batch, options.stats, columns, tables, to_beat or Examples(options.examples))
    lengths: Counter[int] = Counter()
    facts = frozenset(batch.facts)
    if batch.holds_inputs:
        lengths.update(batch.lengths.tolist())
        facts |= {Fact(INPUT_DIGEST, text) for text in _digests(batch, table)}
    return Totals(tallies, columns, rows, lengths=lengths, facts=facts, examples=examples)


def _values(
    batch: BatchSums, options: Options
) -> tuple[dict[int, Columns], list[Float[Tensor, "batch _column"]]]:
    """For each layer in order: what its columns hold, and each input's values."""
    columns: dict[int, Columns] = defaultdict(tuple)
    tables: dict[int, list[Tensor]] = defaultdict(list)
    for index, stat in enumerate(options.stats):
        for layers in _alike(batch.layers, index):
            sums = [batch.layers[layer].sums[index] for layer in layers]
            joined = {name: torch.cat([own[name] for own in sums]) for name in sums[0]}
            values, positions = stat._finish(joined, may_sample=options.max_rows is not None)
            if batch.repeats is not None and any(batch.repeats):
                values = _with_repeats(values, batch.repeats * len(layers))
            own = _columns(stat, values, batch.layers[layers[0]].heads, positions)
            table = torch.cat([value[..., None].flatten(1) for value in values.values()], 1)
            for layer, part in zip(layers, table.chunk(len(layers)), strict=True):
                columns[layer] += own
                tables[layer].append(part)
    return dict(sorted(columns.items())), [torch.cat(tables[layer], 1) for layer in sorted(tables)]


def _alike(layers: dict[int, LayerSums], index: int) -> Iterator[list[int]]:
    """Layers whose sums for one statistic can be finished together, as if they were more inputs."""
    groups: dict[Hashable, list[int]] = {}
    for layer, own in layers.items():
        if index in own.sums:
            layout = own.heads, *((name, part.shape, part.device) for name, part in own.sums[index].items())
            groups.setdefault(layout, []).append(layer)
    for group in groups.values():
        elements = sum(part.numel() + 1 for part in layers[group[0]].sums[index].values())
        step = max(1, _ELEMENTS_AT_ONCE // elements)
        for start in range(0, len(group), step):
            yield group[start : start + step]


def _with_repeats(values: dict[str, Tensor], repeats: list[int]) -> dict[str, Tensor]:
    """m copies of an error have m^2 times its variance, which is 1 + 3 + 5 + ... times."""
    factors = 2 * torch.tensor(repeats, device="cpu") + 1
    return values | {
        key: value * along_inputs(upload(factors, value.device), value)
        for key, value in values.items()
        if key.endswith(SAMPLING_VARIANCE)
    }


def _columns(
    stat: Statistic, values: dict[str, Tensor], heads: int, positions: tuple[int, ...] | None
) -> Columns:
    highest = {name for name, key in stat._known_keys.items() if key.is_maximum}
    columns = []
    for key, value in values.items():
        name = key.removesuffix(SAMPLING_VARIANCE)
        shape = tuple(value.shape[1:])
        if name in stat.dims:
            dims = tuple(stat.dims[name])
        elif shape == (heads,):
            dims = ("head",)
        else:
            dims = tuple(f"{stat.prefix}{name}_dim{i}" for i in range(len(shape)))
        if len(dims) != len(shape):
            raise InputError(
                f"{type(stat).__name__}.dims names {stat.dims[name]} for {name!r}, whose shape is {shape}."
            )
        columns.append(Column(stat.prefix + key, dims, shape, positions, stat.prefix + key in highest))
    return tuple(columns)


def _check_keys(keys: list[str]) -> None:
    repeated = sorted(key for key, count in Counter(keys).items() if count > 1)
    if repeated:
        raise InputError(f"Two statistics both give {repeated[0]!r}. Give one of them a prefix=.")
    for key in keys:
        taken = key in ("layer", "head", "input", "module")
        if taken or any(key.endswith(suffix) and key.removesuffix(suffix) in keys for suffix in RESERVED):
            raise InputError(f"The key {key!r} is one that the report itself uses. Choose another name.")


def _digests(batch: BatchSums, values: Float[Tensor, "batch column"]) -> list[str]:
    """What tells each input from others, so that merging two reports can notice those that they share."""
    # Once decoding has begun the ids do not, since a prompt may have many continuations.
    if batch.hashes is not None and not batch.is_continued:
        return [f"{number:016x}" for number in batch.hashes.tolist()]
    # Images, graphs and generated texts are known by their values, rounded so that batching seldom changes them.
    rows = values.nan_to_num().round(decimals=6).add(0.0).bfloat16().view(torch.int16).numpy()
    return [digest(row.tobytes()) for row in rows if len(np.unique(row)) >= _TELLING_VALUES]
