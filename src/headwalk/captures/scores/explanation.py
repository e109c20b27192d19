"""One score, or its lead over other keys', as a labelled table of the products of its query's and its key's parts."""

from collections.abc import Mapping
from typing import Any, SupportsIndex

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwalk.captures.connection import Connection
from headwalk.captures.indexing import index_within
from headwalk.captures.scores.features import ERROR, FEATURE
from headwalk.captures.scores.parts import ScoreParts
from headwalk.captures.scores.stream_parts import BIAS
from headwalk.engine.rewrites import require_repeatable
from headwalk.errors import InputError, NotApplicableError, warn
from headwalk.record import Attention

POSITION_BIAS = "position bias"
_KEYS_AT_ONCE = 16
# In a score. Its key's attention would be off by a factor of 1.6.
_VISIBLE_ROUNDING = 0.5


def _key_weights(
    seen: list[int], key: int, against: SupportsIndex | str | None, attention: Attention
) -> dict[int, float]:
    """How much each key's score counts in what is explained."""
    if isinstance(against, str) and against != "mean":
        raise InputError(f"against is another key's index, or 'mean'; not {against!r}.")
    if against is None:
        others = []
    else:
        others = seen if isinstance(against, str) else [index_within(against, attention.shape[3], "against")]
    weights = {other: -1 / len(others) for other in others}
    return weights | {key: weights.get(key, 0) + 1}


def _changed(what: str) -> NotApplicableError:
    return NotApplicableError(f"an edit or a hook has changed {what}, so its parts would not add up to it")


def _weighted_keys(
    parts: ScoreParts, name: str, head: int, weights: dict[int, float]
) -> dict[str, Float[Tensor, "d_head"]]:
    """By part. Each key may have other features."""
    totals: dict[str, Any] = {}
    for slots in torch.tensor(list(weights), device="cpu").split(_KEYS_AT_ONCE):
        found = parts.of_tokens(slots, head)
        for slot in slots[~found.k_holds[:, 0].cpu()].tolist():
            raise _changed(f"head {name}'s k at token {slot}")
        k = found.k[:, 0].cpu().double()
        summed = torch.einsum("t,tpe->pe", k.new_tensor([weights[slot] for slot in slots.tolist()]), k)
        for part, vector in zip(found.names, summed, strict=True):
            totals[part] = totals.get(part, 0) + vector
    # Features that only later keys have belong with the other features.
    features = sorted(
        (part for part in totals if part.startswith(FEATURE)), key=lambda part: (len(part), part)
    )
    return {part: totals[part] for part in (*features, *totals)}


def _checked_error(explanation: xr.DataArray, unexplained: float) -> dict[str, float]:
    """An autoencoder can miss most of the stream, or just the little of it that this head reads."""
    is_error = (explanation.query_part == ERROR) | (explanation.key_part == ERROR)
    is_fixed = explanation.query_part.isin([BIAS, POSITION_BIAS]) & explanation.key_part.isin(
        [BIAS, POSITION_BIAS]
    )
    others = explanation.where(~is_error & ~is_fixed, 0)
    by_error = abs(float(explanation.where(is_error, 0).sum()))
    # Features that cancel each other still explain something.
    by_others = max(abs(float(others.sum())), float(abs(others).max()))
    share = by_error / (by_error + by_others) if by_error else 0.0
    if unexplained > 0.5:
        warn(
            f"The autoencoder's error is {unexplained:.0%} of the squared length of the query's or the key's stream, "
            "so its features explain little. Check that it was trained on this model, at this point in the stream, "
            "and with the same processing of the weights."
        )
    elif share > 0.5:
        warn(
            f"The autoencoder's error supplies more of this score than its features do: {share:.0%} of the two."
        )
    return {"unexplained": unexplained, "error_share": share}


@torch.no_grad()
def explained_score(
    layers: Mapping[int, Connection],
    layer: int,
    head: SupportsIndex,
    query: SupportsIndex,
    key: SupportsIndex,
    batch: SupportsIndex,
    features: Any,
    against: SupportsIndex | str | None,
) -> xr.DataArray:
    attention = layers[layer]._call.attention
    require_repeatable(attention, layers[layer]._samples)
    row, head, query, key = map(
        index_within, (batch, head, query, key), attention.shape, ("batch", "head", "query", "key")
    )
    name = f"{layer}.{head}"
    parts = ScoreParts(layers, layer, row, features)
    scores = parts.formula.rows(slice(query, query + 1))
    first = scores.keys.start
    seen = (scores.seen[head, 0].cpu().nonzero()[:, 0] + first).tolist()
    weights = _key_weights(seen, key, against, attention)
    for slot in weights.keys() - seen:
        real = attention.visibility.query_real[row]
        cause = "the key is masked or removed"
        if not real[query] or not real[slot]:
            last = int(real.nonzero().max())
            cause = f"the {'key' if real[query] else 'query'} is padding, and this row's last token is {last}"
        raise InputError(
            f"Query {query} of head {name} cannot see key {slot} in row {row}, so there is no score: {cause}."
        )
    of_query = parts.of_tokens(torch.tensor([query], device="cpu"), head)
    if not of_query.q_holds.all():
        raise _changed(f"head {name}'s q at token {query}")
    of_keys = _weighted_keys(parts, name, head, weights)
    holds = scores.holds[head, 0].tolist()
    for slot in (slot for slot in weights if not holds[slot - first]):
        raise NotApplicableError(
            f"head {name}'s score from query {query} to key {slot} is more than q.k and a position bias, as under an "
            "edit or a hook, so its parts would not add up to it"
        )

    table = of_query.q[0, 0].cpu().double() @ torch.stack(list(of_keys.values())).T
    labels = {"query_part": of_query.names, "key_part": list(of_keys)}

    def weighted(by_key: Float[Tensor, "head 1 key"]) -> float:
        values = by_key[head, 0].tolist()
        return sum(weight * values[slot - first] for slot, weight in weights.items())

    if (gap := abs(float(table.sum()) - weighted(scores.products))) > _VISIBLE_ROUNDING:
        warn(
            f"The model's rounding, in {attention.source.dtype}, has moved this score {gap:.2g} from the sum of its "
            "parts. Differences of that size mean little; a model in float32 has smaller ones."
        )
    if scores.position_bias is not None:
        total = weighted(scores.position_bias)
        table = torch.block_diag(table, table.new_tensor([[total]]))
        labels = {side: [*names, POSITION_BIAS] for side, names in labels.items()}
    explanation = xr.DataArray(table.numpy(), labels, list(labels), "score")
    if features is not None:
        explanation.attrs = _checked_error(explanation, parts.stream.unexplained(sorted({query, key})))
    return explanation
