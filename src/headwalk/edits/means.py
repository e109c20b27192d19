"""Each head's mean z over a reference: over all of the chosen rows, or at each position.

A `Mean` says which rows are averaged, and is then shown one layer's z after another. `run_reference` fills any number
of them in one pass over the reference. They hold only for the weights as they were, so none outlives its run.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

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
from headwalk.tap.checks import finite_z_verdict
from headwalk.tap.draft import HeadOutputs
from headwalk.tap.threads import isolated
from headwalk.transport.precision import fp64

_OTHER_ROWS = (
    "The mean is over the rows of reference= that queries= chooses. To average over others, pass "
    "reference_queries=, such as slice(None) for all."
)


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    """Two tables by position, of which either may be the longer."""
    if total is None:
        return part
    shorter, longer = sorted((total, part), key=len)
    longer[: len(shorter)] += shorter
    return longer


@dataclass(eq=False)
class Mean:
    """Unless it is `by_position`, every row counts as being at position 0."""

    # A parsed selection of the reference's rows, or None for all.
    rows: Positions | None
    by_position: bool
    layers: set[int] = field(default_factory=set)
    # By layer, `[position, head, d_head]` and `[position]`. Once finished, each has an empty last position.
    _sums: dict[int, Tensor] = field(default_factory=dict)
    _counts: dict[int, Tensor] = field(default_factory=dict)

    def add(self, place: Place, call: AttentionCall, z: HeadOutputs) -> HeadOutputs:
        tokens, layer = call.tokens, place.layer
        place.forward.verdicts.append(finite_z_verdict(z, call.attention.visibility, layer))
        try:
            counted = tokens.counted & place.queries(tokens)
        except InputError as error:
            raise InputError(f"{self.rows} does not fit reference=. {error} {_OTHER_ROWS}") from None
        values = fp64(z[counted.to(z.device)])
        if self.by_position:
            positions = tokens.positions[:, tokens.past :][counted]
            counts = positions.bincount(minlength=1)
            sums = values.new_zeros(len(counts), *values.shape[1:])
            sums.index_put_((upload(positions, sums.device),), values, accumulate=True)
        else:
            sums, counts = values.sum(0, keepdim=True), counted.sum().view(1)
        self._sums[layer] = _added(self._sums.get(layer), sums)
        self._counts[layer] = _added(self._counts.get(layer), counts)
        return z

    def finish(self) -> None:
        if idle := sorted(self.layers - self._sums.keys()):
            raise InputError(
                f"reference= did not run layers {idle}, so they have no mean. A decoder needs labels."
            )
        if empty := sorted(layer for layer in self.layers if not self._counts[layer].any()):
            raise InputError(f"{self.rows} chooses no token of reference= in layers {empty}. {_OTHER_ROWS}")
        for layer in self.layers:
            self._sums[layer] = pad(self._sums[layer].cpu(), (0, 0, 0, 0, 0, 1))
            self._counts[layer] = pad(self._counts[layer], (0, 1))

    def _entries(self, layer: int, positions: Int[Tensor, "batch query"]) -> Int[Tensor, "batch query"]:
        return positions.clamp(0, len(self._counts[layer]) - 1)

    def overall(self, layer: int) -> Float[Tensor, "head d_head"]:
        return self._sums[layer][0] / self._counts[layer][0]

    def at(self, layer: int, positions: Int[Tensor, "batch query"], like: Tensor) -> Tensor:
        """For rows at these positions, in a shape that broadcasts to z. It is NaN where the reference has no row."""
        if not self.by_position:
            return upload(self.overall(layer).to(like.dtype), like.device)
        used, index = self._entries(layer, positions.cpu()).unique(return_inverse=True)
        means = self._sums[layer][used] / self._counts[layer][used, None, None]
        return upload(means.to(like.dtype), like.device)[upload(index, like.device)]

    def require_reached(self, layer: int, tokens: Tokens, rows: Bool[Tensor, "batch query"]) -> None:
        if not self.by_position:
            return
        counts = self._counts[layer]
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
