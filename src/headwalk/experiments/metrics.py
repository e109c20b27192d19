"""One number for each input, from the model's output."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from headwalk.errors import InputError
from headwalk.experiments.trials import KeyScores
from headwalk.geometry.precision import at_least_fp32
from headwalk.inputs.batches import Batch

Metric = Callable[[Any, Any], Any]
_OWN_METRIC = "Pass metric=lambda logits, batch: ..., giving one number for each input."


def next_token_loss(
    output: Any, batch: Batch, run: KeyScores, vocabulary: int | None
) -> Float[Tensor, "batch"]:
    """Each input's mean cross-entropy, in nats, on its labels if it has any; NaN where there is nothing to predict."""
    logits, tokens, packing = getattr(output, "logits", output), run.tokens, run.forward.packing
    if tokens.graph is not None:
        raise InputError(f"Graphs have no next token. {_OWN_METRIC}")
    if not run.causal:
        raise InputError(
            f"This model sees later tokens, so next-token loss means nothing for it. {_OWN_METRIC}"
        )
    if not isinstance(logits, Tensor) or logits.shape[-1] < (vocabulary or 0):
        raise InputError(f"Next-token loss needs a language-model head. {_OWN_METRIC}")
    labels = {**batch.extras, **(batch.payload if isinstance(batch.payload, Mapping) else {})}.get("labels")
    if packing is not None and logits.shape[:-1] == packing.shape:
        is_packed = isinstance(labels, Tensor) and labels.shape == packing.shape
        logits, labels = (
            packing.apart(logits),
            packing.apart(labels) if labels is not None and is_packed else labels,
        )
    targets = labels.cpu() if isinstance(labels, Tensor) and labels.shape == tokens.real.shape else tokens.ids
    if targets is None or logits.shape[:-1] != targets.shape:
        raise InputError(
            f"Next-token loss needs [batch, pos, vocabulary] logits that line up with the token ids. These are "
            f"{list(logits.shape)}, or the model ran on embeddings. {_OWN_METRIC}"
        )
    losses = []
    for row, wanted, real in zip(logits, targets, tokens.real, strict=True):
        slots = real.nonzero()[:, 0]
        losses.append(
            cross_entropy(at_least_fp32(row[slots[:-1].to(row.device)]), wanted[slots[1:]].to(row.device))
        )
    return torch.stack(losses).cpu().double()


def users_metric(
    metric: Metric, output: Any, batch: Batch, size: int, device: torch.device
) -> Float[Tensor, "batch"]:
    given = batch.on(device)
    if isinstance(given, Mapping):
        given = {"input_index": batch.numbers, **Batch(batch.extras, None).on(device), **given}
    result = metric(getattr(output, "logits", output), given)
    try:
        values = torch.as_tensor(result, device="cpu").detach().cpu().double()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"metric must return a tensor, not {type(result).__name__}.") from error
    if values.numel() != size:
        raise InputError(
            f"metric must return one number for each of the batch's {size} inputs, not shape {list(values.shape)}. "
            "Do not average over the batch."
        )
    return values.flatten()
