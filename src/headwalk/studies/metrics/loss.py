"""The metrics "loss" and "kl", which score whatever the model predicts.

What that is shows in a batch's clean output. Logits with one row for each input are a classifier's, and logits at
each token are a language model's or a tagger's. Any other output has no loss to measure, so "loss" is how far it
moves, and "kl" refuses it.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from headwalk.data.batches import Batch
from headwalk.data.tensor_batches import UNSCORED
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.record import Tokens
from headwalk.studies.metrics.base import OWN_METRIC
from headwalk.studies.metrics.output_change import output_change
from headwalk.studies.metrics.predictions import BatchMetric, OutputTokens, by_rows
from headwalk.studies.metrics.reading import Reading, logits_in
from headwalk.transport.precision import at_least_fp32

# The exponential of a larger change in a log-probability might overflow.
_LARGEST_RISE = 30


class _Wanted(NamedTuple):
    """The id that each slot is labelled with, or else holds."""

    ids: Int[Tensor, "batch slot"]
    are_labels: bool
    # Whether it is the token before each that predicts it.
    are_next: bool

    def targets(self, tokens: Tokens) -> Int[Tensor, "batch slot"]:
        """What each slot should predict."""
        if not self.are_next:
            return self.ids
        targets = torch.full_like(self.ids, UNSCORED)
        has_next = tokens.real & (tokens.positions < tokens.real.sum(-1, keepdim=True) - 1)
        targets[has_next] = self.ids[tokens.positions > 0]
        return targets


def loss(host: Host, batch: Batch, clean: Any, seen: OutputTokens) -> BatchMetric:
    """Each input's mean cross-entropy, in nats."""
    labels = _labels_of(batch)
    logits = logits_in(clean)
    if isinstance(logits, Tensor) and seen.tokens.graph is None:
        if _picks_a_class(host, clean, seen.tokens, labels is not None):
            name = "loss on the clean run's top class" if labels is None else "loss on the labels"
            return BatchMetric(name, Reading(partial(_class_loss, _classes(logits, labels))))
        if (wanted := _wanted(host, logits, labels, seen)) is not None:
            return _token_loss(logits, wanted, seen)
    reading = Reading(output_change(clean, seen))
    return BatchMetric("relative distance from the clean output", reading, has_slope=False)


def divergence(host: Host, batch: Batch, clean: Any, seen: OutputTokens) -> BatchMetric:
    """KL(clean, edited) in nats. Each input's is the mean over the predictions of its labels, or else over all."""
    labels = _labels_of(batch)
    logits = logits_in(clean)
    if isinstance(logits, Tensor) and _picks_a_class(host, clean, seen.tokens, labels is not None):
        before = _log_probabilities(logits)
        reading = Reading(lambda output: by_rows(_divergences, logits_in(output), before).cpu().double())
        return BatchMetric("kl", reading, has_slope=False)
    if (slots := _predicting_slots(host, clean, labels, seen)) is None:
        found = (
            f"a tensor of shape {list(logits.shape)}"
            if isinstance(logits, Tensor)
            else f"a {type(logits).__name__}"
        )
        raise InputError(
            f"'kl' compares predictions, but the model gave {found}, which is not known to be logits of one class "
            "or token. Load it with its head, or give an encoder-decoder labels. 'loss' measures how far any other "
            f"output moves. Or: {OWN_METRIC}"
        )
    reading = seen.mean_at(slots, logits, lambda picked: by_rows(_divergences, picked, before))
    before = _log_probabilities(reading.picked(clean))
    return BatchMetric("kl", reading, slots.any(1), has_slope=False)


def _labels_of(batch: Batch) -> Any:
    fields = {**batch.extras, **(batch.payload if isinstance(batch.payload, Mapping) else {})}
    return fields.get("labels", fields.get("label"))


def _picks_a_class(host: Host, output: Any, tokens: Tokens, has_labels: bool) -> bool:
    logits = logits_in(output)
    settings = host.settings()
    if logits.ndim != 2 or len(logits) != tokens.size or logits.shape[1] < 2:
        return False
    if settings.get("problem_type") not in (None, "single_label_classification"):
        return False
    # A bare tensor might as well be an embedding.
    classes = getattr(host.module, "num_classes", len(settings.get("id2label", ())))
    return logits is not output or has_labels or classes == logits.shape[1]


def _classes(logits: Float[Tensor, "batch class"], labels: Any) -> Int[Tensor, "batch"]:
    if labels is None:
        return logits.argmax(-1)
    given = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    is_one_each = given.dtype.kind in "iu" and given.size == len(logits)
    if not is_one_each or not 0 <= given.min() <= given.max() < logits.shape[1]:
        raise InputError(
            f"The default loss needs one label for each input, from 0 to {logits.shape[1] - 1}. {OWN_METRIC}"
        )
    return torch.tensor(given.flatten(), dtype=torch.long, device="cpu")


def _class_loss(classes: Int[Tensor, "batch"], output: Any) -> Float[Tensor, "batch"]:
    # A confident model's loss is lost in float32.
    return cross_entropy(logits_in(output).cpu().double(), classes.cpu(), reduction="none")


def _wanted(host: Host, logits: Tensor, labels: Any, seen: OutputTokens) -> _Wanted | None:
    """For logits at each token. Only a causal language model's are set beside the next token's label or id."""
    tokens = seen.tokens
    if not seen.fit(logits):
        return None
    if seen.packing is not None and isinstance(labels, Tensor) and labels.shape == seen.packing.shape:
        labels = seen.packing.apart(labels)
    if isinstance(labels, Tensor) and labels.shape == tokens.real.shape:
        labels = labels.cpu()
    elif _has_rows(labels):
        raise InputError(
            f"The default loss needs labels as a tensor with one for each token, {list(tokens.real.shape)}, and -100 "
            f"where nothing is scored. {OWN_METRIC}"
        )
    else:
        # One label for a whole input, such as a data set's topic, says nothing about its tokens.
        labels = None
    predicts_next = (
        seen.is_causal and not host.has_decoder and logits.shape[-1] >= (host.vocabulary_size or 0)
    )
    ids = tokens.known_ids if labels is None and predicts_next else labels
    if ids is None or ids.is_floating_point():
        return None
    # An image's placeholders are no words, so they are never scored.
    ids = ids.long().masked_fill(~tokens.real | tokens.placeholders, UNSCORED)
    if ids.max() >= logits.shape[-1]:
        # The output is a state, and not logits.
        return None
    return _Wanted(ids, labels is not None, predicts_next)


def _has_rows(labels: Any) -> bool:
    if isinstance(labels, list | tuple):
        return any(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in labels)
    return getattr(labels, "ndim", 0) > 1


def _token_loss(logits: Tensor, wanted: _Wanted, seen: OutputTokens) -> BatchMetric:
    # Some models let an image's tokens see each other, or a whole prefix.
    scored = (wanted.ids != UNSCORED) & (seen.tokens.positions > 0)
    if wanted.are_next and seen.are_seen_early(scored):
        raise InputError(
            f"This model sees later tokens, so next-token loss means nothing for it. {OWN_METRIC} Or give labels "
            "that are -100 wherever the model sees ahead."
        )
    targets = wanted.targets(seen.tokens)
    slots = targets != UNSCORED
    ids = targets[slots]
    reading = seen.mean_at(
        slots, logits, lambda picked: by_rows(partial(cross_entropy, reduction="none"), picked, ids)
    )
    return BatchMetric("next-token loss" if wanted.are_next else "loss on the labels", reading, slots.any(1))


def _predicting_slots(
    host: Host, clean: Any, labels: Any, seen: OutputTokens
) -> Bool[Tensor, "batch slot"] | None:
    """None unless the output is logits at each token."""
    logits = logits_in(clean)
    if not isinstance(logits, Tensor) or not seen.fit(logits) or logits.shape[-1] < 2:
        return None
    wanted = _wanted(host, logits, labels, seen)
    if wanted is not None and wanted.are_labels:
        return wanted.targets(seen.tokens) != UNSCORED
    # A bare tensor might as well be a state.
    are_logits = wanted is not None or logits is not clean or logits.shape[-1] == host.vocabulary_size
    return seen.tokens.real if are_logits else None


def _log_probabilities(logits: Float[Tensor, "read token"]) -> Float[Tensor, "read token"]:
    return at_least_fp32(logits.detach()).log_softmax(-1)


def _divergences(
    logits: Float[Tensor, "read token"], log_p: Float[Tensor, "read token"]
) -> Float[Tensor, "read"]:
    """The sum of (q - p) - p log(q / p). The first part sums to zero, and cancels the rounding of the second.

    The plain sum is wrong by 1e-7 in float32, which is more than a weak head's whole effect.
    """
    log_q = logits.log_softmax(-1)
    # A token that both runs rule out gives NaN.
    rise = (log_q - log_p).nan_to_num(0, neginf=-torch.inf)
    capped = rise.clamp(max=_LARGEST_RISE)
    gained = (log_q - capped).exp() * capped.expm1()
    return (gained - log_p.exp() * rise).sum(-1)
