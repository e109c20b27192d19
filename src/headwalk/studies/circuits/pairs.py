"""Batches of inputs, each beside the batch of its sources."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from headwalk.data.batches import Batch, Batcher
from headwalk.data.tensor_batches import real_slots
from headwalk.edits.alignment import unequal_lengths
from headwalk.errors import InputError
from headwalk.hosts.arguments import boundaries_among
from headwalk.hosts.pyg.graph_inputs import is_graph
from headwalk.hosts.pyg.node_types import node_count
from headwalk.record.token_text import decoded

_LONGEST_SHOWN = 40


@dataclass(frozen=True, eq=False, kw_only=True)
class Pair(Batch):
    """A batch of inputs that knows the batch of their sources."""

    source: Batch

    def digest(self) -> str:
        return super().digest() + self.source.digest()


def _tokens_by_number(batches: list[Batch]) -> dict[int, list[int | None]]:
    """Each input's ids, or a None for each node. Other inputs' lengths show only when they run."""
    found: dict[int, list[int | None]] = {}
    for batch in batches:
        if batch.numbers is None:
            continue
        payload = batch.payload
        rows: list[list[int | None]] = []
        if is_graph(payload):
            rows = [[None] * node_count(graph) for graph in payload.to_data_list()]
        elif isinstance(payload, Mapping) and "input_ids" in payload:
            ids = payload["input_ids"].cpu()
            real = real_slots(ids, payload.get("attention_mask"))
            if boundaries_among(dict(payload)).intended(real) is None:
                rows = [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
        found.update(zip(batch.numbers.tolist(), rows, strict=False))
    return found


def _require_equal_lengths(inputs: list[Batch], sources: list[Batch], batcher: Batcher, advice: str) -> None:
    own, theirs = _tokens_by_number(inputs), _tokens_by_number(sources)
    if not own or not theirs:
        return
    for number in sorted(own.keys() | theirs.keys()):
        pair: list[list[Any]] = [own.get(number, []), theirs.get(number, [])]
        if len(pair[0]) == len(pair[1]):
            continue
        message = unequal_lengths(number, *map(len, pair))
        longest = max(pair, key=len)
        if (
            len(longest) <= _LONGEST_SHOWN
            and None not in longest
            and (tokenizer := batcher.run_inputs.tokenizer())
        ):
            spelled = ("|".join(decoded(tokenizer, [token]) for token in ids) for ids in pair)
            message += " They are {!r} and {!r}.".format(*spelled)
        raise InputError(message + advice)


def _numbers(batches: list[Batch]) -> list[list[int] | None]:
    return [None if batch.numbers is None else batch.numbers.tolist() for batch in batches]


def paired_batches(
    inputs: Batcher,
    sources: Batcher,
    equal_lengths: bool = True,
    if_miscounted: str = "",
    if_unequal: str = "",
) -> list[Batch]:
    """A `Pair` for each batch. All are made at once, so that a bad pair is refused before the model runs."""
    sources.sizes = inputs.sizes
    sources.started = inputs.started
    own, theirs = list(inputs.batches()), list(sources.batches())
    if inputs.run_inputs.size != sources.run_inputs.size:
        raise InputError(
            f"There are {inputs.run_inputs.size} inputs but {sources.run_inputs.size} sources. Each needs one."
            + if_miscounted
        )
    if equal_lengths:
        _require_equal_lengths(own, theirs, inputs, if_unequal)
    if _numbers(own) != _numbers(theirs):
        raise InputError(
            "The inputs and the sources come in batches of different sizes. Pass both in the same form, such as two "
            "lists."
        )
    # The metric must ask the same question of both, so the inputs' labels serve the sources too.
    return [
        Pair(**vars(batch), source=replace(source, extras=source.extras | batch.extras))
        for batch, source in zip(own, theirs, strict=True)
    ]
