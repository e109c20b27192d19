"""What the queue holds.

A record is a recipe: it says how a layer's result follows from q, k, v and the weights. An `Entry` pairs one with its
`Evidence`, which is what the model really computed. `verifying.py` compares the two.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Float
from torch import Tensor, nn

from headwalk.record import AttentionCall
from headwalk.tap.forward import Forward
from headwalk.tap.random_projections import ProjectedWeights, projection_of
from headwalk.transport.frames import Frame
from headwalk.transport.ov import OVWeights


class Needs(NamedTuple):
    """What a layer's clients ask of its record, taken together. `Observer` explains each."""

    weights: bool = False
    gradients: bool = False
    z: bool = False
    takes_late_checks: bool = True
    streams: bool = False


class ZCheck(NamedTuple):
    """How a host computed z, and what to say if that is not pattern @ v."""

    refusal: str
    # Added to the refusal for decoding steps.
    between_steps: str = ""
    # Whether the host kept the scores in the model's dtype, and the same for each row's log-sum-exp.
    rounds_scores: bool = True
    rounds_totals: bool = False
    # Names this way of calling the layer. Its first use is checked on every row, and later ones on a few.
    way: Hashable = None
    # Set where any row of any call could differ.
    every_row: bool = False
    # Set where the record is known to give the host's pattern. A z that differs then costs only the transport.
    trusts_pattern: bool = False


@dataclass(eq=False)
class Evidence:
    """What the model computed, as far as the hooks saw it."""

    # What the output projection was to get. It is a copy, since the model may gate or norm its own in place.
    z: Float[Tensor, "batch query head d_head"] | None = None
    z_check: ZCheck | None = None
    pattern: Float[Tensor, "batch head query key"] | None = None
    # The projection read z times any gate, and times any norm's gain.
    gate: Float[Tensor, "batch query head _"] | None = None
    gain: Float[Tensor, "head d_head"] | None = None
    output: Float[Tensor, "batch query d_out"] | None = None
    # The layer's own weights, whatever the edits do to the record's. A decoding step has only the way to read them.
    weights: OVWeights | None = None
    projected: ProjectedWeights | None = None
    read_weights: Callable[[], OVWeights] | None = None
    # An edit replaces v and z, so those of an edited call are checked before the edit, and not here.
    is_edited: bool = False
    is_checked: bool = False
    # Whether the weights are plain parameters that were projected before the call, and so can be read later.
    weights_persist: bool = True

    def take_weights(self, weights: OVWeights, module: nn.Module, forward: Forward) -> None:
        ahead = forward.projected.get(module)
        self.projected = projection_of(module, weights, forward.projected)
        self.weights = replace(weights, memo=self.projected.memo)
        self.weights_persist = self.projected is ahead and bool(self.projected.marks)


@runtime_checkable
class FrameReader(Protocol):
    """Follows the parts round a sublayer, to find what joins it to the residual stream. The hosts have one."""

    def stream(self, draft: Any) -> Tensor | None: ...

    def begins_survey(self, draft: Any) -> bool: ...

    def frame(self, entry: "Entry", output: Tensor | None) -> Frame | str: ...


def copies(*tensors: Tensor | None) -> list[Any]:
    """Each tensor is copied once, since a layer's x, stream and residual may be the same one."""
    made: dict[int, Tensor] = {}
    for tensor in tensors:
        if tensor is not None and id(tensor) not in made:
            made[id(tensor)] = (tensor.detach() if tensor.requires_grad else tensor).clone()
    return [made.get(id(tensor)) for tensor in tensors]


def surroundings_key(module: nn.Module) -> Hashable:
    """The name under which an attention module's `FrameReader` is shared."""
    return id(module), "surroundings"


@dataclass(eq=False)
class Entry:
    """One layer's call in one forward call, or in several decoding steps that have been joined."""

    forward: Forward
    module: nn.Module
    # These two are the `Sublayer`'s.
    layer: int
    key: Hashable
    needs: Needs
    evidence: Evidence = field(default_factory=Evidence, repr=False)
    surroundings: FrameReader | None = None
    # What the pre-norm read.
    stream: Tensor | None = None
    call: AttentionCall = field(init=False, repr=False)

    def with_record(
        self, forward: Forward, call: AttentionCall, evidence: Evidence, stream: Tensor | None
    ) -> "Entry":
        """An entry for the same layer, with nothing of a host's in it."""
        entry = Entry(
            forward, self.module, self.layer, self.key, self.needs, evidence, self.surroundings, stream
        )
        entry.call = call
        return entry
