"""The loss that `sink_ablation` measures where it is given no metric."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from headwalk.errors import InputError
from headwalk.experiments.metrics import OWN_METRIC, logits_in
from headwalk.experiments.trials import KeyScores
from headwalk.geometry.precision import at_least_fp32
from headwalk.hosts import Host
from headwalk.inputs.batches import Batch
from headwalk.record import Tokens, Visibility

_UNSCORED = -100
_ROWS_AT_ONCE = 256


def _fields(batch: Batch) -> dict[str, Any]:
    return {**batch.extras, **(batch.payload if isinstance(batch.payload, Mapping) else {})}


class DefaultLoss:
    """The metric where the user gives none: a classifier's loss, or else next-token loss."""

    def __init__(self, host: Host) -> None:
        self._host, self.name = host, ""

    def fitted(self, clean: Any, batch: Batch, run: KeyScores) -> Callable[[Any], Float[Tensor, "batch"]]:
        """The loss of any output for this batch, given the clean one."""
        fields = _fields(batch)
        labels = fields.get("labels", fields.get("label"))
        if run.tokens.graph is not None:
            raise InputError(f"Graphs have no next token. {OWN_METRIC}")
        if self._classifies(clean, run.tokens, labels is not None):
            self._named("loss on the " + ("clean run's top class" if labels is None else "labels"))
            return partial(_class_loss, self._classes(logits_in(clean), labels))
        if run.tokens.patches is not None:
            is_bare = isinstance(clean, Tensor) and clean.ndim == 2
            raise InputError(
                "An image has no next token, and the model's output is not known to be class logits. "
                + (
                    "If it is, give the batches labels. "
                    if is_bare
                    else "Load the model with its classifier. "
                )
                + f"For anything else: {OWN_METRIC}"
            )
        self._named("next-token loss")
        targets = _next_tokens(clean, fields.get("labels"), run, self._host.vocabulary_size)
        return partial(_next_token_loss, targets, run)

    def _named(self, name: str) -> None:
        if self.name not in ("", name):
            raise InputError(
                "Some batches have labels and others have none, so their losses cannot be averaged."
            )
        self.name = name

    def _classifies(self, output: Any, tokens: Tokens, has_labels: bool) -> bool:
        logits = logits_in(output)
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != tokens.size:
            return False
        # A bare tensor might as well be an embedding.
        classes = getattr(self._host.module, "num_classes", len(self._host.settings().get("id2label", ())))
        return logits is not output or has_labels or classes == logits.shape[1]

    def _classes(self, logits: Float[Tensor, "batch class"], labels: Any) -> Int[Tensor, "batch"]:
        problem = self._host.settings().get("problem_type")
        if logits.shape[1] < 2 or problem not in (None, "single_label_classification"):
            raise InputError(
                f"The default loss is for a model that picks one of several classes. {OWN_METRIC}"
            )
        if labels is None:
            return logits.argmax(-1)
        given = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        if (
            given.dtype.kind not in "iu"
            or given.size != len(logits)
            or not 0 <= given.min() <= given.max() < logits.shape[1]
        ):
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


def _next_tokens(
    output: Any, labels: Any, run: KeyScores, vocabulary: int | None
) -> Int[Tensor, "batch slot"]:
    """The labels if there are any, or else the ids. An image's placeholders are no words, so they are never scored."""
    tokens, packing = run.tokens, run.forward.packing
    sees_later = f"This model sees later tokens, so next-token loss means nothing for it. {OWN_METRIC}"
    if run.seeing_ahead and not tokens.placeholders.any():
        raise InputError(sees_later)
    logits = logits_in(output)
    if not isinstance(logits, Tensor) or logits.shape[-1] < (vocabulary or 0):
        raise InputError(f"Next-token loss needs a language-model head. {OWN_METRIC}")
    if packing is not None and isinstance(labels, Tensor) and labels.shape == packing.shape:
        labels = packing.apart(labels)
    has_labels = isinstance(labels, Tensor) and labels.shape == tokens.real.shape
    targets = labels.cpu() if has_labels else tokens.known_ids
    if targets is None or _by_input(logits, run).shape[:-1] != targets.shape:
        raise InputError(
            f"Next-token loss needs [batch, pos, vocabulary] logits that line up with the token ids. These are "
            f"{list(logits.shape)}, or the model ran on embeddings. {OWN_METRIC}"
        )
    targets = targets.masked_fill(tokens.placeholders, _UNSCORED)
    # Some models let an image's tokens see each other, or a whole prefix.
    scored = (targets != _UNSCORED) & (tokens.positions > 0)
    if any((_seen_early(visibility) & scored).any() for visibility in run.seeing_ahead):
        raise InputError(f"{sees_later} Or give labels that are -100 wherever the model sees ahead.")
    return targets


def _by_input(logits: Tensor, run: KeyScores) -> Tensor:
    packing = run.forward.packing
    return packing.apart(logits) if packing is not None and logits.shape[:-1] == packing.shape else logits


def _next_token_loss(
    targets: Int[Tensor, "batch slot"], run: KeyScores, output: Any
) -> Float[Tensor, "batch"]:
    """Each input's mean cross-entropy, in nats; NaN where there is nothing to predict."""
    logits, losses = _by_input(logits_in(output), run), []
    for row, wanted, real in zip(logits, targets, run.tokens.real, strict=True):
        slots = real.nonzero()[:, 0]
        losses.append(
            cross_entropy(at_least_fp32(row[slots[:-1].to(row.device)]), wanted[slots[1:]].to(row.device))
        )
    return torch.stack(losses).cpu().double()
