"""Batches of inputs, each beside the batch of its sources."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from headwalk.data.batches import Batch, Batcher
from headwalk.data.tensor_batches import real_slots
from headwalk.edits.alignment import unequal_lengths
from headwalk.errors import InputError
from headwalk.hosts.pyg.graph_inputs import is_graph
from headwalk.hosts.pyg.node_types import node_count
from headwalk.record.token_text import decoded
from headwalk.tap.packed_rows import Boundaries

_LONGEST_SHOWN = 40


def _tokens(batch: Batch) -> Iterator[tuple[int, list[int | None]]]:
    """Each input's number and its ids, or a None for each node. Other inputs' lengths show only when they run."""
    payload, rows = batch.payload, list[list[int | None]]()
    if is_graph(payload):
        rows = [[None] * node_count(graph) for graph in payload.to_data_list()]
    elif isinstance(payload, Mapping) and batch.numbers is not None and "input_ids" in payload:
        real = real_slots(ids := payload["input_ids"].cpu(), payload.get("attention_mask"))
        if Boundaries.among(dict(payload)).intended(real) is None:
            rows = [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
    return zip([] if batch.numbers is None else batch.numbers.tolist(), rows, strict=False)


def paired_batches(inputs: Batcher, sources: Batcher) -> list[tuple[Batch, Batch]]:
    """All of them, so that a pair that does not match is refused before the model runs."""
    sides = [list(batcher.batches()) for batcher in (inputs, sources)]
    if inputs.roster.size != sources.roster.size:
        raise InputError(
            f"There are {inputs.roster.size} inputs but {sources.roster.size} sources. Each needs one."
        )
    own, theirs = ({number: ids for batch in side for number, ids in _tokens(batch)} for side in sides)
    for number in sorted(own.keys() | theirs.keys()) if own and theirs else ():
        if len((pair := (own.get(number, []), theirs.get(number, [])))[0]) != len(pair[1]):
            message, longest = unequal_lengths(number, *map(len, pair)), max(pair, key=len)
            if (
                len(longest) <= _LONGEST_SHOWN
                and None not in longest
                and (tokenizer := inputs.roster.tokenizer())
            ):
                spelled = ("|".join(decoded(tokenizer, [token]) for token in ids) for ids in pair)  # type: ignore[list-item]
                message += " They are {!r} and {!r}.".format(*spelled)
            raise InputError(message)
    if len({repr([None if b.numbers is None else b.numbers.tolist() for b in side]) for side in sides}) > 1:
        raise InputError(
            "The inputs and the sources come in batches of different sizes. Pass both in the same form, such as two "
            "lists."
        )
    # The metric must ask the same question of both, so the inputs' labels serve the sources too.
    return [
        (batch, replace(source, extras=source.extras | batch.extras))
        for batch, source in zip(*sides, strict=True)
    ]
