"""The tokens that each edge raises most, for the explorer.

One head's edge writes its attention times a vector that depends only on the key. The norms on the way to the logits,
held at their scale, multiply that by a number that depends only on the query. So one ranking serves a key's edges.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.captures import Connection
from headwalk.captures.readouts import Readout
from headwalk.captures.writes import TOP_TOKENS, KeyWrites
from headwalk.errors import HeadwalkError, NotApplicableError
from headwalk.record import AttentionCall, upload
from headwalk.transport.ov import per_head
from headwalk.transport.precision import at_least_fp32

# Multiplications. A CPU core takes about a minute over so many.
_MOST_WORK_UNASKED = 2e12
_LOGITS_AT_ONCE = 2**14
_KEYS_AT_ONCE = 128
_GROUP = 32


def _highest(logits: Float[Tensor, "key logit"]) -> tuple[Float[Tensor, "key top"], Int[Tensor, "key top"]]:
    """As `topk`, which is slow on long rows. The highest entries lie in the groups whose maxima are highest."""
    keys, size = logits.shape
    if size % _GROUP or size < _GROUP * TOP_TOKENS:
        return tuple(logits.topk(min(TOP_TOKENS, size)))  # type: ignore[return-value]
    groups = logits.view(keys, _GROUP, -1).amax(1).topk(TOP_TOKENS).indices
    starts = torch.arange(0, size, size // _GROUP, device=logits.device)
    ids = (groups[..., None] + starts).flatten(1)
    values, places = logits.gather(1, ids).topk(TOP_TOKENS)
    return values, ids.gather(1, places)


def _work(tokens: int, d_head: int, width: int) -> tuple[int, int]:
    """For one head and logit: unembedding each key's vector, and unembedding W_O first."""
    return tokens * width, d_head * width + tokens * d_head


def _ranked(
    v: Float[Tensor, "head key d_head"], W_O: Float[Tensor, "head d_head d"], W_U: Float[Tensor, "d logit"]
) -> tuple[Float[Tensor, "head key top"], Int[Tensor, "head key top"]]:
    direct, factored = _work(v.shape[1], *W_O.shape[1:])
    size = W_U.shape[1]
    found = []
    starts = sorted({*range(0, size, _LOGITS_AT_ONCE), size - size % _GROUP, size})
    for start, stop in pairwise(starts):
        part = W_U[:, start:stop].to(v)
        if direct <= factored:
            factors = [((v @ W_O).flatten(0, 1), part)]
        else:
            factors = list(zip(v, (W_O.flatten(0, 1) @ part).unflatten(0, W_O.shape[:2]), strict=True))
        best = [_highest(rows @ right) for left, right in factors for rows in left.split(_KEYS_AT_ONCE)]
        found.append((torch.cat([values for values, _ in best]), torch.cat([ids for _, ids in best]) + start))
    values, places = torch.cat([values for values, _ in found], 1).topk(min(TOP_TOKENS, size))
    ids = torch.cat([ids for _, ids in found], 1).gather(1, places)
    return values.unflatten(0, v.shape[:2]), ids.unflatten(0, v.shape[:2])


def _of_layer(readout: Readout, layer: int, call: AttentionCall, row: int) -> KeyWrites:
    W_O = call.transport_weights().W_O
    W_U = readout.path.W_U
    if call.has_vector_gate:
        raise NotApplicableError(
            "a gate gives each query its own output weights; use run.unembed for one edge"
        )
    slots = call.tokens.real[row].nonzero()[:, 0]
    real = upload(slots, W_U.device)
    first = int(slots[0])
    v = per_head(at_least_fp32(call.v[row].to(W_U.device))[:, real], len(W_O))
    logits, ids = _ranked(v, readout.normed(W_O.to(v), layer, row, first), W_U)
    # Any vector shows how the norms' scales differ from one query to the next.
    probe = torch.arange(len(W_U), device=W_U.device).to(v).sin()
    sizes = readout.normed(probe, layer, row, slice(None)).norm(dim=-1)
    scales = (sizes[real] / sizes[first]).expand(len(W_O), -1)
    if call.gate is not None:
        scales = scales * call.gate[row].to(v)[real, :, 0].T
        if (scales < 0).any():
            raise NotApplicableError("a gate reverses some of its heads; use run.unembed for one edge")
    return KeyWrites(ids.cpu(), logits.cpu(), scales.cpu(), readout.path.soft_cap is not None)


def _readout(
    layers: Mapping[int, Connection], final: Tensor | None, row: int, asked: bool | None
) -> Readout | str:
    last = list(layers.values())[-1]
    tokens = last._call.tokens
    host = None if last._origin is None else last._origin.host
    if asked is False:
        return "They were left out, as asked."
    has_no_ids = tokens.known_ids is None and (host is None or host.vocabulary_size is None)
    if has_no_ids or tokens.patches is not None:
        return "This model has no unembedding into tokens."
    try:
        readout = Readout(layers, final, warns=False)
    except NotApplicableError as reason:
        return f"No unembedding can be read from here: {reason}."
    except HeadwalkError as error:
        return str(error)
    # The user's own hooks may not expect the few tokens that are run, and the rest of the page needs none.
    except Exception as error:
        return f"Finding the unembedding runs the model on a few tokens, which failed: {error!r}."
    width, size = readout.path.W_U.shape
    length = int(tokens.real[row].sum())
    work = sum(
        layer.n_heads * size * min(_work(length, layer.v.shape[3], width)) for layer in layers.values()
    )
    if asked is None and readout.path.W_U.is_cpu and work > _MOST_WORK_UNASKED:
        return (
            "They would take minutes on a CPU. Pass writes=True (--writes) to wait, or explore fewer layers."
        )
    return readout


def key_writes(
    layers: Mapping[int, Connection],
    final: Float[Tensor, "batch query d"] | None,
    row: int,
    asked: bool | None,
) -> Iterator[KeyWrites | str]:
    """Each layer's in turn, or a sentence that says why it has none."""
    readout = _readout(layers, final, row, asked)
    for layer, connection in layers.items():
        try:
            yield readout if isinstance(readout, str) else _of_layer(readout, layer, connection._call, row)
        except NotApplicableError as reason:
            yield f"In layer {layer}, {reason}."
        except HeadwalkError as error:
            yield str(error)
