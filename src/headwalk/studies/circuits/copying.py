"""Which heads' OV maps copy tokens. After Elhage et al. (2021)."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.captures.direct_path import trial_run
from headwalk.captures.readouts import refused_as
from headwalk.data.running import open_host
from headwalk.errors import NotApplicableError, warn
from headwalk.hosts import Host
from headwalk.record import AttentionCall
from headwalk.studies.experiment import require_ran
from headwalk.transport.precision import at_least_fp32, no_autocast

_TOKENS_AT_ONCE = 2**13


def _round_trip(host: Host) -> Float[Tensor, "d d"]:
    W_E, W_U, _ = host.embeddings()
    if W_E.shape != W_U.T.shape:
        raise NotApplicableError("the model's embedding and unembedding differ in size")
    pieces = zip(W_U.split(_TOKENS_AT_ONCE, 1), W_E.split(_TOKENS_AT_ONCE), strict=True)
    total: Any = sum(at_least_fp32(out) @ at_least_fp32(into).to(out.device) for out, into in pieces)
    return total


@checked
def copying_scores(model: Any, *, layers: Indices | None = None) -> xr.DataArray:
    """By layer and head: the sum of the eigenvalues of W_E M_h W_U over the sum of their sizes.

    It is 1 for a head that raises the logit of the token that it reads, and -1 for one that lowers it. It rests on the
    weights alone and leaves out every norm, so it changes when TransformerLens folds those in.
    """
    host = open_host(model, needs_head=True)
    chosen = [sublayer.layer for sublayer in host.select(layers)]
    round_trip = cache(partial(_round_trip, host))
    reasons = {}

    def scores_of(layer: int, call: AttentionCall) -> Float[np.ndarray, "head"]:
        unknown = np.full(call.attention.shape[1], np.nan)
        if layer not in chosen:
            return unknown
        shape = round_trip().shape
        try:
            W_V, W_O = call.fixed_weights().ov()
            if (W_O.shape[2], W_V.shape[1]) != shape:
                raise NotApplicableError("its OV maps are not as wide as the embedding")
        except NotApplicableError as reason:
            reasons[layer] = f"layer {layer} has no such map, since {reason}"
            return unknown
        # A product's eigenvalues, zeros aside, stay the same when its first factor moves to the end.
        values = torch.linalg.eigvals((W_O @ round_trip().to(W_O) @ W_V).cpu().double())
        return (values.sum(-1).real / values.abs().sum(-1)).numpy()

    with refused_as("copying_scores"), torch.no_grad(), no_autocast(host.device):
        by_layer = trial_run(host, scores_of)[0]
        # A decoder that is used alone never runs its cross-attention.
        if layers is None:
            chosen = sorted(by_layer)
        require_ran(chosen, by_layer)
        scores = np.full((len(chosen), max(len(by_layer[layer]) for layer in chosen)), np.nan)
        for row, layer in zip(scores, chosen, strict=True):
            row[: len(by_layer[layer])] = by_layer[layer]
        if len(reasons) == len(chosen):
            raise NotApplicableError(reasons[chosen[0]])
    if reasons:
        warn(f"The copying scores of layers {list(reasons)} are NaN: {next(iter(reasons.values()))}.")
    labels: dict[str, Any] = {"layer": chosen, "head": range(scores.shape[1])}
    return xr.DataArray(scores, labels, list(labels), "copying_score", {"convention": host.convention()})
