"""What `sink_ablation` measures where it is given no metric.

The choice is made from a batch's clean output. Logits with one row for each input are a classifier's, and logits at
each token are a language model's or a tagger's; both get a cross-entropy. Any other output has no loss to measure, so
the metric is how far it moves.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from headwalk.data.batches import Batch
from headwalk.data.tensor_batches import UNSCORED
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.record import Tokens, Visibility
from headwalk.studies.metrics.logit_difference import OWN_METRIC
from headwalk.studies.metrics.reading import logits_in
from headwalk.studies.sinks.key_scores import TokenSet
from headwalk.transport.precision import at_least_fp32

_ROWS_AT_ONCE = 256


class DefaultMetric(NamedTuple):
    name: str
    of_output: Callable[[Any], Tensor]
    # Which inputs have something to score.
    has_value: Tensor | bool = True


def default_metric(host: Host, clean: Any, batch: Batch, sets: list[TokenSet]) -> DefaultMetric:
    """The metric for this batch, given its clean output."""
    fields = {**batch.extras, **(batch.payload if isinstance(batch.payload, Mapping) else {})}
    labels = fields.get("labels", fields.get("label"))
    logits = logits_in(clean)
    # The output's tokens are the decoder's, if there is one.
    scores = sets[-1] if host.has_decoder else sets[0]
    if isinstance(logits, Tensor) and scores.tokens.graph is None:
        if _picks_a_class(host, clean, scores.tokens, labels is not None):
            name = "loss on the clean run's top class" if labels is None else "loss on the labels"
            return DefaultMetric(name, partial(_class_loss, _classes(logits, labels)))
        if (loss := _token_loss(host, clean, labels, scores)) is not None:
            return loss
    return DefaultMetric("relative distance from the clean output", _output_change(clean, scores))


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


def _seen_early(visibility: Visibility) -> Bool[Tensor, "batch slot"]:
    """The tokens that an earlier one can learn of, since it sees that token or one after it."""
    slots = visibility.key_real.shape[1]
    furthest = torch.zeros(visibility.key_real.shape, dtype=torch.long, device="cpu")
    for start in range(0, slots, _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, slots))
        device = torch.device("cpu") if visibility.irregular is None else visibility.irregular.device
        allowed = visibility.allowed(slice(None), rows, slice(0, slots), device).any(1).cpu()
        furthest[:, rows] = (allowed * torch.arange(slots, device="cpu")).amax(-1)
    return pad(furthest.cummax(1).values, (1, -1), value=-1) >= torch.arange(slots, device="cpu")


def _token_loss(host: Host, clean: Any, labels: Any, scores: TokenSet) -> DefaultMetric | None:
    """For logits at each token. Only a causal language model's are set beside the next token's label or id."""
    tokens = scores.tokens
    packing = scores.forward.packing
    logits = _by_input(logits_in(clean), scores)
    if logits.shape[:-1] != tokens.real.shape:
        return None
    if packing is not None and isinstance(labels, Tensor) and labels.shape == packing.shape:
        labels = packing.apart(labels)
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
        scores.is_causal and not host.has_decoder and logits.shape[-1] >= (host.vocabulary_size or 0)
    )
    wanted = tokens.known_ids if labels is None and predicts_next else labels
    if wanted is None or wanted.is_floating_point():
        return None
    # An image's placeholders are no words, so they are never scored.
    wanted = wanted.long().masked_fill(~tokens.real | tokens.placeholders, UNSCORED)
    if wanted.max() >= logits.shape[-1]:
        # The output is a state, and not logits.
        return None
    name = "next-token loss" if predicts_next else "loss on the labels"
    targets = _next_tokens(wanted, scores) if predicts_next else wanted
    return DefaultMetric(name, partial(_mean_loss, targets, scores), (targets != UNSCORED).any(-1))


def _has_rows(labels: Any) -> bool:
    if isinstance(labels, list | tuple):
        return any(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in labels)
    return getattr(labels, "ndim", 0) > 1


def _next_tokens(wanted: Int[Tensor, "batch slot"], scores: TokenSet) -> Int[Tensor, "batch slot"]:
    """What each real token should predict."""
    tokens = scores.tokens
    # Some models let an image's tokens see each other, or a whole prefix.
    scored = (wanted != UNSCORED) & (tokens.positions > 0)
    if any((_seen_early(visibility) & scored).any() for visibility in scores.seeing_ahead):
        raise InputError(
            f"This model sees later tokens, so next-token loss means nothing for it. {OWN_METRIC} Or give labels "
            "that are -100 wherever the model sees ahead."
        )
    targets = torch.full_like(wanted, UNSCORED)
    has_next = tokens.real & (tokens.positions < tokens.real.sum(-1, keepdim=True) - 1)
    targets[has_next] = wanted[tokens.positions > 0]
    return targets


def _mean_loss(targets: Int[Tensor, "batch slot"], scores: TokenSet, output: Any) -> Float[Tensor, "batch"]:
    """Each input's mean cross-entropy, in nats; NaN where there is nothing to predict."""
    losses = []
    for row, wanted in zip(_by_input(logits_in(output), scores), targets, strict=True):
        slots = (wanted != UNSCORED).nonzero()[:, 0]
        losses.append(cross_entropy(at_least_fp32(row[slots.to(row.device)]), wanted[slots].to(row.device)))
    return torch.stack(losses).cpu().double()


def _by_input(output: Tensor, scores: TokenSet) -> Tensor:
    """With each document of a packed row in a row of its own."""
    packing = scores.forward.packing
    return packing.apart(output) if packing is not None and output.shape[:-1] == packing.shape else output


def _main_tensors(output: Any, tokens: Tokens) -> dict[str | None, Tensor]:
    """The logits or the first states. A heterogeneous graph may have a tensor for each node type."""
    output = logits_in(output)
    if isinstance(output, Mapping) and output and output.keys() <= tokens.by_type.keys():
        return {name: at_least_fp32(part) for name, part in output.items() if isinstance(part, Tensor)}
    if isinstance(output, Mapping):
        output = list(output.values())
    parts = output if isinstance(output, list | tuple) else [output]
    for part in parts:
        if isinstance(part, Tensor) and part.is_floating_point() and (part.ndim or tokens.size == 1):
            return {None: at_least_fp32(torch.atleast_1d(part))}
    raise InputError(f"The model gave a {type(output).__name__}, with no tensor to compare. {OWN_METRIC}")


def _node_counts(tokens: Tokens, node_type: str | None) -> list[Tensor]:
    """How many rows each graph might have in an output with one row for each node."""
    if node_type is not None:
        return [tokens.by_type[node_type].real.sum(1)]
    if tokens.graph is None:
        return []
    counts = [own.real.sum(1) for own in (tokens, *tokens.by_type.values())]
    return [*counts, counts[0] - sum(tokens.graph.added or (1,))]


def _squared_norms(values: Tensor, node_type: str | None, scores: TokenSet) -> Float[Tensor, "batch"]:
    """Of each input's own part of an output, without its padding."""
    values = _by_input(values, scores)
    tokens = scores.tokens
    if values.ndim > 2 and values.shape[:2] == tokens.real.shape:
        return values.flatten(2).square().sum(-1).cpu().double().where(tokens.real, 0).sum(1)
    rows = values.reshape(len(values), -1).square().sum(1).cpu().double()
    if tokens.size == 1:
        return rows.sum(0, keepdim=True)
    if len(rows) == tokens.size and node_type is None:
        return rows
    fitting = {
        tuple(counts.tolist()) for counts in _node_counts(tokens, node_type) if counts.sum() == len(rows)
    }
    if len(fitting) != 1:
        raise InputError(
            f"The model's output has shape {list(values.shape)}, which does not show each of the batch's "
            f"{tokens.size} inputs' own part. Pass batch_size=1, or a metric. {OWN_METRIC}"
        )
    return torch.stack([part.sum() for part in rows.split(list(fitting.pop()))])


def _output_change(clean: Any, scores: TokenSet) -> Callable[[Any], Float[Tensor, "batch"]]:
    """For each input, norm(output - clean) / norm(clean)."""
    tokens = scores.tokens
    before = _main_tensors(clean, tokens)

    def norms(parts: dict[str | None, Tensor]) -> Tensor:
        return torch.stack([_squared_norms(part, name, scores) for name, part in parts.items()]).sum(0).sqrt()

    size = norms(before)

    def change(output: Any) -> Float[Tensor, "batch"]:
        after = _main_tensors(output, tokens)
        return norms({name: after[name] - part for name, part in before.items()}) / size

    return change
