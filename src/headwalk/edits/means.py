"""Each head's mean z over a reference: over all of the chosen rows, or at each position.

A `Mean` says which rows are averaged, and is then shown one layer's z after another. `run_reference` fills any number
of them in one pass over the reference. They hold only for the weights as they were, so none outlives its run.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk._typing import Positions
from headwalk.data.batches import Batch
from headwalk.data.running import inference, run_batch
from headwalk.edits.alignment import inputs_by_slot
from headwalk.edits.applier import Applier
from headwalk.edits.heads import Trace
from headwalk.edits.plan import Place
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.attachment import Attachment
from headwalk.record import AttentionCall, Tokens, upload
from headwalk.record.fingerprints import digest, fingerprint
from headwalk.record.hashing import mix
from headwalk.tap.checks import finite_z_verdict
from headwalk.tap.draft import HeadOutputs
from headwalk.tap.threads import isolated
from headwalk.transport.precision import fp64

_OTHER_ROWS = (
    "The mean is over the rows of reference= that queries= chooses. To average over others, pass "
    "reference_queries=, such as slice(None) for all."
)


def _is_known_by_ids(tokens: Tokens) -> bool:
    """Whether equal ids mean equal inputs. Pixels, edges or an encoder's text may differ under the same ids."""
    has_more = tokens.has_other_side or tokens.images is not None or tokens.graph is not None
    return tokens.ids is not None and not has_more


def _marks(tokens: Tokens) -> Int[Tensor, "batch query"]:
    """A hash that tells rows apart: by their input's ids, or else by its place in the run."""

    def of_inputs(own: Tokens) -> Int[Tensor, "batch slot"]:
        inputs = own.id_digests().numpy() if _is_known_by_ids(tokens) else np.array(own.input_numbers)
        ids = 0 if own.ids is None else own.ids.numpy()
        return torch.from_numpy(mix(inputs[:, None], own.positions.numpy(), ids).view(np.int64))

    return tokens.by_input(of_inputs)[:, tokens.past :]


class _Sums(NamedTuple):
    """Over some rows of one layer, by position."""

    z: Float[Tensor, "position head d_head"]
    counts: Int[Tensor, "position"]
    # These wrap around.
    marks: Int[Tensor, "position"]

    def lengthened(self, length: int) -> "_Sums":
        extra = max(0, length - len(self.counts))
        return _Sums(*(pad(table, (0, 0) * (table.ndim - 1) + (0, extra)) for table in self))

    def plus(self, other: "_Sums | None") -> "_Sums":
        if other is None:
            return self
        shorter, longer = sorted((self, other), key=lambda sums: len(sums.counts))
        for total, part in zip(longer, shorter, strict=True):
            total[: len(part)] += part
        return longer

    def finished(self, answers: "_Sums | None") -> "_Sums":
        """On the CPU, with an empty last position. The answers' sums fill the positions that have no row."""
        own = self._replace(z=self.z.cpu())
        if answers is not None:
            own = own.lengthened(len(answers.counts))
            empty = (own.counts[: len(answers.counts)] == 0).nonzero()[:, 0]
            for table, filling in zip(own, answers, strict=True):
                table[empty] = filling.cpu()[empty]
        return own.lengthened(len(own.counts) + 1)


@dataclass(eq=False)
class Mean:
    """Unless it is `by_position`, every row counts as being at position 0.

    An answer that `log_prob` has appended is no part of its input. Its rows serve only a mean by position, and only
    where no input's own rows do.
    """

    # A parsed selection of the reference's rows, or None for all.
    rows: Positions | None
    by_position: bool
    layers: set[int] = field(default_factory=set)
    # By layer.
    _sums: dict[int, _Sums] = field(default_factory=dict)
    _of_answers: dict[int, _Sums] = field(default_factory=dict)

    def add(self, place: Place, call: AttentionCall, z: HeadOutputs) -> HeadOutputs:
        tokens, layer = call.tokens, place.layer
        place.forward.verdicts.append(finite_z_verdict(z, call.attention.visibility, layer))
        try:
            counted = tokens.counted & place.queries(tokens)
        except InputError as error:
            raise InputError(f"{self.rows} does not fit reference=. {error} {_OTHER_ROWS}") from None
        if tokens.appended is not None:
            if self.by_position:
                answers = self._summed(z, tokens, counted & tokens.appended)
                self._of_answers[layer] = answers.plus(self._of_answers.get(layer))
            counted = counted & ~tokens.appended
        self._sums[layer] = self._summed(z, tokens, counted).plus(self._sums.get(layer))
        return z

    def _summed(self, z: HeadOutputs, tokens: Tokens, rows: Bool[Tensor, "batch query"]) -> _Sums:
        values = fp64(z[rows.to(z.device)])
        positions = tokens.positions[:, tokens.past :][rows] * self.by_position
        counts = positions.bincount(minlength=1)
        if self.by_position:
            sums = values.new_zeros(len(counts), *values.shape[1:])
            sums.index_put_((upload(positions, sums.device),), values, accumulate=True)
        else:
            sums = values.sum(0, keepdim=True)
        return _Sums(sums, counts, torch.zeros_like(counts).index_add_(0, positions, _marks(tokens)[rows]))

    def finish(self) -> None:
        if idle := sorted(self.layers - self._sums.keys()):
            raise InputError(
                f"reference= did not run layers {idle}, so they have no mean. A decoder needs labels."
            )
        for layer in self.layers:
            self._sums[layer] = self._sums[layer].finished(self._of_answers.pop(layer, None))
        if empty := sorted(layer for layer in self.layers if not self._sums[layer].counts.any()):
            raise InputError(f"{self.rows} chooses no token of reference= in layers {empty}. {_OTHER_ROWS}")

    def is_only_of(
        self, layer: int, tokens: Tokens, rows: Bool[Tensor, "batch query"], is_of_inputs: bool
    ) -> bool:
        """Whether each of these rows has a mean over itself alone. `is_of_inputs` if this run was the reference."""
        if not (is_of_inputs or _is_known_by_ids(tokens)):
            return False
        sums = self._sums[layer]
        entries = self._entries(layer, tokens.positions[:, tokens.past :] * self.by_position)[rows]
        counts = sums.counts[entries]
        return bool(counts.all()) and torch.equal(sums.marks[entries], counts * _marks(tokens)[rows])

    def _entries(self, layer: int, positions: Int[Tensor, "batch query"]) -> Int[Tensor, "batch query"]:
        return positions.clamp(0, len(self._sums[layer].counts) - 1)

    def overall(self, layer: int) -> Float[Tensor, "head d_head"]:
        return self._sums[layer].z[0] / self._sums[layer].counts[0]

    def at(self, layer: int, positions: Int[Tensor, "batch query"], like: Tensor) -> Tensor:
        """For rows at these positions, in a shape that broadcasts to z. It is NaN where the reference has no row."""
        if not self.by_position:
            return upload(self.overall(layer).to(like.dtype), like.device)
        used, index = self._entries(layer, positions.cpu()).unique(return_inverse=True)
        means = self._sums[layer].z[used] / self._sums[layer].counts[used, None, None]
        return upload(means.to(like.dtype), like.device)[upload(index, like.device)]

    def require_reached(self, layer: int, tokens: Tokens, rows: Bool[Tensor, "batch query"]) -> None:
        if not self.by_position:
            return
        counts = self._sums[layer].counts
        positions = tokens.positions[:, tokens.past :]
        lacking = (rows & (counts[self._entries(layer, positions)] == 0)).nonzero().tolist()
        if not lacking:
            return
        row, query = lacking[0]
        slot = tokens.past + query
        number = int(inputs_by_slot(tokens)[row, slot])
        if self.rows is None:
            cause = f"the longest input of reference= has {len(counts) - 1} tokens"
        else:
            cause = f"reference_queries={self.rows} chooses no token of reference= there"
        rest = "queries='prompt'" if tokens.generated[row, slot] else "queries="
        raise InputError(
            f"Position {int(positions[row, query])} of input {number} has no mean in layer {layer}: "
            f"{cause}. Give it a reference that reaches that position, or leave the row out with {rest}."
        )


def run_reference(
    host: Host, batches: Iterable[Batch], forward: Callable[[Any, Any], Any] | None, means: Collection[Mean]
) -> str:
    """Fill in the means. Gives a label for the inputs, which does not depend on their order or batching."""
    traces = [Trace(layers=sorted(m.layers), queries=m.rows, point="z", visit=m.add) for m in means]
    content = 0
    with isolated(), inference(host), Attachment(host, Applier(host, traces)):
        for batch in batches:
            run_batch(host, batch, forward)
            parts = [batch.digest()] if batch.numbers is None else batch.inputs()
            content += sum(int(digest(fingerprint(part)), 16) for part in parts)
    for mean in means:
        mean.finish()
    return f"inputs {content % 2**64:016x}"
