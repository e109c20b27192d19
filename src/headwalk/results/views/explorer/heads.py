"""What the page knows of each head: its statistics, and the size and effect of what it carries."""

from contextlib import suppress
from typing import Any

import torch

from headwalk.captures import Connection
from headwalk.captures.writes import KeyWrites
from headwalk.engine.energy import value_grams
from headwalk.engine.sweep import Sweep
from headwalk.errors import NotApplicableError
from headwalk.results.views.explorer.arrays import counts, floats
from headwalk.stats.base import KEYS
from headwalk.stats.roles import HeadRoles
from headwalk.stats.sinks import Sinks

_SHOWN = ("sink_score", "first_token_score", "entropy", *HeadRoles._keys)


def statistic_texts() -> dict[str, dict[str, str]]:
    return {
        name: {"label": key.label, "reading": f"{key.reading} {key.caution}"}
        for name, key in ((name, KEYS[name]) for name in _SHOWN)
    }


def head_statistics(connection: Connection, row: int) -> dict[str, list[float | None]]:
    values = dict(Sinks().update(connection))
    # Only tokens with ids have roles.
    with suppress(NotApplicableError):
        values |= HeadRoles().update(connection)
    return {
        name: [value if value == value else None for value in values[name][row].tolist()]
        for name in _SHOWN
        if name in values
    }


def contribution_data(connection: Connection, row: int) -> dict[str, Any]:
    """For each key, the products of the heads' messages with each other, as a lower triangle."""
    call, heads = connection._call, connection.n_heads
    if call.gate is not None:
        return {"noContribution": "a gate scales this layer's heads, and a what-if could change it"}
    try:
        grams = value_grams(call, Sweep(call.attention), call.tokens.slots)
    except NotApplicableError as reason:
        return {"noContribution": str(reason)}
    first, second = torch.tril_indices(heads, heads, device="cpu")
    return {"grams": floats(grams[row].cpu()[call.tokens.real[row]][:, first, second])}


def writes_data(writes: KeyWrites | str, numbers: dict[int, int]) -> dict[str, Any]:
    """`numbers` gives each token id its place in the page's vocabulary, and grows."""
    if isinstance(writes, str):
        return {"noWrites": writes}
    ids, places = writes.ids.unique(return_inverse=True)
    own = torch.tensor([numbers.setdefault(token, len(numbers)) for token in ids.tolist()], device="cpu")
    return {
        "isSoftCapped": writes.is_soft_capped,
        "topCount": places.shape[-1],
        "topTokens": counts(own[places]),
        "topLogits": floats(writes.logits),
        "logitScales": floats(writes.scales),
    }
